"""Gets a prompt's hidden states out of vLLM's worker. No other module knows vLLM's insides.

vLLM has no public way to return a middle layer's states while it generates. It does let a class
add methods to its workers, so this one hooks a layer and reads which rows are whose.
"""

from typing import TYPE_CHECKING, Any

from omni_serve.payload import codec

if TYPE_CHECKING:
    import torch
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

CHECKED_VERSION = "0.30.0"
EXTENSION = f"{__name__}.WorkerExtension"
KEY = "omni_serve_states"
"""The key in a request's `extra_args` whose value names the place to keep its states."""


def is_checked_version() -> bool:
    from vllm import __version__

    release, _, _ = __version__.partition("+")
    return release == CHECKED_VERSION


def correct_media_positions(vllm_input: dict[str, Any]) -> dict[str, Any]:
    """Give a Qwen3-Omni prompt's media the positions that transformers gives them.

    vLLM's range for a picture or a clip begins at its first feature, but its position code takes
    the range to begin at the start marker, and so puts every patch one place late in the grid. A
    range that includes the markers, and says that they are not features, suits both. Clips need it
    too: one left late would overlap the next picture, and vLLM's engine dies of that.
    """
    import torch
    from vllm.multimodal.inputs import PlaceholderRange

    def with_markers(place: PlaceholderRange) -> PlaceholderRange:
        is_feature = torch.tensor([False, *[True] * place.length, False])
        return PlaceholderRange(place.offset - 1, place.length + 2, is_feature)

    if not is_checked_version():
        return vllm_input
    placeholders = {
        kind: [with_markers(place) for place in ranges]
        for kind, ranges in vllm_input["mm_placeholders"].items()
    }
    return {**vllm_input, "mm_placeholders": placeholders}


def why_unavailable(config: "VllmConfig") -> str | None:
    """Return why vLLM cannot give hidden states with this configuration, or None if it can."""
    from vllm import __version__

    if not is_checked_version():
        return f"it needs vLLM {CHECKED_VERSION}, and this is {__version__}"
    compilation = config.compilation_config
    parallel = config.parallel_config
    # Hooks do not run in compiled code, nor in a CUDA graph.
    if compilation.mode or compilation.cudagraph_mode.mixed_mode().name != "NONE":
        return (
            "it needs prompts to be read eagerly: in engine_args, set enforce_eager, or "
            "compilation_config to {mode: 0, cudagraph_mode: FULL_DECODE_ONLY}"
        )
    if config.use_v2_model_runner:
        return "it needs VLLM_USE_V2_MODEL_RUNNER=0 in the stage's env"
    if parallel.pipeline_parallel_size > 1 or parallel.data_parallel_size > 1:
        return "it works with tensor_parallel_size only, not with pipeline or data parallelism"
    return None


class WorkerExtension:
    """vLLM mixes this class into its worker, and `collective_rpc` calls the public methods.

    The names have a prefix so that they cannot clash with the worker's own.
    """

    model_runner: "GPUModelRunner"
    rank: int

    def omni_serve_watch(self, num_layers: int) -> None:
        """Start recording the hidden states that follow this many layers."""
        self._omni_serve_recorded: dict[str, dict[str, torch.Tensor]] = {}
        if self.rank == 0:
            decoder = self.model_runner.get_model().language_model.model
            decoder.layers[num_layers - 1].register_forward_hook(self._omni_serve_record)

    def _omni_serve_record(
        self,
        layer: "torch.nn.Module",
        inputs: tuple["torch.Tensor", ...],
        outputs: tuple["torch.Tensor", "torch.Tensor"],
    ) -> None:
        import torch

        runner = self.model_runner
        first_rows = runner.query_start_loc.np
        for index, id in enumerate(runner.input_batch.req_ids):
            request = runner.requests[id]
            key = (request.sampling_params.extra_args or {}).get(KEY)
            start = int(runner.input_batch.num_computed_tokens_cpu[index])
            prompt_length = request.num_prompt_tokens
            if key is None or start >= prompt_length:
                continue
            first_row = int(first_rows[index])
            num_rows = min(int(first_rows[index + 1]) - first_row, prompt_length - start)
            rows = slice(first_row, first_row + num_rows)
            positions = slice(start, start + num_rows)

            hidden, residual = outputs
            if key not in self._omni_serve_recorded:
                self._omni_serve_recorded[key] = {
                    "states": torch.zeros(prompt_length, hidden.shape[1], dtype=hidden.dtype),
                    "seen": torch.zeros(prompt_length, dtype=torch.bool),
                    "positions": request.mrope_positions[:, :prompt_length].float(),
                }
            recorded = self._omni_serve_recorded[key]
            recorded["states"][positions] = (hidden[rows] + residual[rows]).cpu()
            recorded["seen"][positions] = True

    def omni_serve_take(self, key: str) -> dict[str, bytes]:
        """Remove and return one prompt's `states`, its `positions`, and which rows were `seen`.

        The result is an encoded payload, which is empty on all ranks but the first.
        """
        from omni_serve.payload.tensors import to_numpy

        recorded = self._omni_serve_recorded.pop(key, {})
        return codec.encode({name: to_numpy(value) for name, value in recorded.items()})
