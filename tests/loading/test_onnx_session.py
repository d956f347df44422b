import subprocess
import sys

from omni_serve.loading.onnx.builder import GraphBuilder, float_value_info
from omni_serve.loading.onnx.session import open_session


def test_a_session_does_not_keep_the_bytes_of_its_model():
    builder = GraphBuilder()
    model = builder.assemble([float_value_info("x")], [float_value_info(builder.op("Neg", "x"))])
    holders = sys.getrefcount(model)
    session = open_session(model)
    assert session.get_inputs() and sys.getrefcount(model) == holders


def test_telemetry_leaves_no_device_id_whoever_imports_the_runtime(tmp_path):
    code = "import omni_serve, piper; from omni_serve.vad import silero; silero.model()"
    subprocess.run([sys.executable, "-c", code], env={"HOME": str(tmp_path)}, check=True)
    assert not list(tmp_path.rglob("*onnxruntime*"))
