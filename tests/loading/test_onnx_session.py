import subprocess
import sys

import numpy as np

from omni_serve.loading.onnx.builder import GraphBuilder, float_value_info
from omni_serve.loading.onnx.session import SessionPair, open_session, optimize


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


def test_a_pair_runs_on_one_core_until_its_second_session_is_opened():
    builder = GraphBuilder()
    doubled = builder.op("Add", "x", "x")
    model = builder.assemble([float_value_info("x")], [float_value_info(doubled)])
    pair = SessionPair(optimize(model), threads=2)

    def threads_of(allowed):
        session = pair.using(allowed)
        assert session.run(None, {"x": np.float32([1, 2])})[0].tolist() == [2, 4]
        return session.get_session_options().intra_op_num_threads

    assert [threads_of(1), threads_of(2)] == [1, 1]
    pair.open_for_several_cores()
    assert [threads_of(1), threads_of(2)] == [1, 2]
