from omni_serve.runtime.stage.process import main

main()
