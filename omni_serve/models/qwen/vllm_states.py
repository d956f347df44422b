"""A prompt's hidden states, out of vLLM's worker. The only module that knows vLLM's insides.

vLLM has no public way to return a middle layer's states while it generates. It does let a class
add methods to its workers, so this one hooks a layer and reads which rows are whose.
"""

from typing import Any

from omni_serve.payload import codec

CHECKED_VERSION = "0.30.0"
EXTENSION = f"{__name__}.WorkerExtension"
KEY = "omni_serve_states"
"""In a request's `extra_args`: the name under which to keep its prompt's states."""


def is_checked_version() -> bool:
    from vllm import __version__

    return __version__.partition("+")[0] == CHECKED_VERSION


def mend_positions(input: dict[str, Any]) -> dict[str, Any]:
    """Give a Qwen3-Omni prompt's media the positions that transformers gives them.

    vLLM's range for a picture or a clip begins at its first feature, but its position code takes
    the range to begin at the start marker, and so puts every patch one place late in the grid. A
    range that includes the markers, and says that they are not features, suits both. Clips need it
    too: one left late would overlap the next picture, and vLLM's engine dies of that.
    """
    import torch
    from vllm.multimodal.inputs import PlaceholderRange

    def with_markers(at: Any) -> Any:
        features = torch.tensor([False, *[True] * at.length, False])
        return PlaceholderRange(at.offset - 1, at.length + 2, features)

    if not is_checked_version():
        return input
    given = input["mm_placeholders"]
    ranges = {kind: list(map(with_markers, places)) for kind, places in given.items()}
    return {**input, "mm_placeholders": ranges}


def obstacle(config: Any) -> str | None:
    """Why a vLLM with this VllmConfig cannot give hidden states, if it cannot."""
    from vllm import __version__

    if not is_checked_version():
        return f"it needs vLLM {CHECKED_VERSION}, and this is {__version__}"
    compilation, parallel = config.compilation_config, config.parallel_config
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
    """vLLM mixes this into its worker. `collective_rpc` calls the methods."""

    model_runner: Any
    rank: int

    def omni_serve_watch(self, layers: int) -> None:
        """Keep the states after this many layers."""
        self._omni_serve_kept: dict[str, dict[str, Any]] = {}
        if self.rank == 0:
            decoder = self.model_runner.get_model().language_model.model
            decoder.layers[layers - 1].register_forward_hook(self._omni_serve_keep)

    def _omni_serve_keep(self, layer: Any, inputs: Any, outputs: Any) -> None:
        import torch

        runner = self.model_runner
        batch, edges = runner.input_batch, runner.query_start_loc.np
        for index, id in enumerate(batch.req_ids):
            request = runner.requests[id]
            key = (request.sampling_params.extra_args or {}).get(KEY)
            start, length = int(batch.num_computed_tokens_cpu[index]), request.num_prompt_tokens
            if key is None or start >= length:
                continue
            count = min(int(edges[index + 1] - edges[index]), length - start)
            rows = slice(int(edges[index]), int(edges[index]) + count)
            hidden, residual = outputs
            if key not in self._omni_serve_kept:
                self._omni_serve_kept[key] = {
                    "states": torch.zeros(length, hidden.shape[1], dtype=hidden.dtype),
                    "seen": torch.zeros(length, dtype=torch.bool),
                    "positions": request.mrope_positions[:, :length].float(),
                }
            kept = self._omni_serve_kept[key]
            kept["states"][start : start + count] = (hidden[rows] + residual[rows]).cpu()
            kept["seen"][start : start + count] = True

    def omni_serve_take(self, key: str) -> dict[str, bytes]:
        """Encoded `states`, `positions`, and which rows were `seen`. Empty on other ranks."""
        from omni_serve.payload.tensors import to_numpy

        kept = self._omni_serve_kept.pop(key, {})
        return codec.encode({name: to_numpy(value) for name, value in kept.items()})
