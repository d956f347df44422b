from omni_serve.generation.loop import Loop

TorchLoop = Loop
