"""The inputs on which Qwen-Omni is compared with transformers are those of its processor.

The processor needs torchvision, which only vLLM's environment has.
"""

import io
import os
import pickle
import subprocess

import numpy as np
import soundfile

from scripts.tiny_qwen_omni import write_qwen3, write_qwen25
from tests.models.qwen.reference import SYSTEM, Reference, audio, image, pixels, user, video

MESSAGES = [SYSTEM, user(image(130, 70), audio(1.3), video(5), "What?")]
PROCESS = """
import pickle, sys, transformers
messages, calls = pickle.load(sys.stdin.buffer)
results = []
for folder, arguments in calls:
    processor = transformers.AutoProcessor.from_pretrained(folder)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, return_tensors="pt", **arguments)
    results.append({name: value.numpy() for name, value in inputs.items()})
pickle.dump(results, sys.stdout.buffer)
"""


def call(reference):
    size = reference.picture_size()
    return reference.folder, {
        "images": [pixels(130, 70)],
        "audio": [soundfile.read(io.BytesIO(audio(1.3)["data"]), dtype="float32")[0]],
        "videos": [pixels(5, 64, 96)],
        "images_kwargs": {"size": size},
        "videos_kwargs": {"size": dict.fromkeys(size, size["longest_edge"]), "fps": 2.0},
    }


def test_the_inputs_that_we_compare_on_are_those_of_transformers_processor(tmp_path_factory):
    references = []
    for name, write in {"qwen3-omni": write_qwen3, "qwen2.5-omni": write_qwen25}.items():
        write(folder := tmp_path_factory.mktemp(name))
        references.append(Reference(name, folder))
    command = [os.environ["OMNI_SERVE_VLLM_PYTHON"], "-c", PROCESS]
    asked = pickle.dumps((MESSAGES, [call(reference) for reference in references]))
    results = pickle.loads(subprocess.check_output(command, input=asked))
    for reference, theirs in zip(references, results, strict=True):
        inputs = reference.inputs(MESSAGES)
        assert inputs.keys() == theirs.keys()
        for name, ours in inputs.items():
            # Pillow and torchvision round a resized pixel differently, by up to two levels in 255.
            within = 0.031 if "pixel" in name else 1e-5
            np.testing.assert_allclose(ours, theirs[name], atol=within, err_msg=name)
