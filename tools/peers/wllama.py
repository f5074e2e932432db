"""Times wllama, which is llama.cpp on WebGPU, from its unpacked npm package."""

from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.responses import FileResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from tools.common.chromium import visit
from tools.common.trial import summarize

_PAGE = """<!doctype html><script type="module">
let outcome;
try {
  const { Wllama } = await import("./wllama/esm/index.js");
  const log = [];
  const note = (...parts) => log.push(parts.join(" "));
  const logger = { debug: note, log: note, warn: note, error: note };
  const engine = new Wllama({ default: "./wllama/esm/wasm/wllama.wasm" }, { logger });
  await engine.loadModelFromUrl(`${location.origin}/model.gguf`, { n_ctx: 2048, n_parallel: 1 });
  // Without a usable adapter, wllama quietly runs on the CPU. Only llama.cpp's log tells where the layers went.
  const placement = log.filter((line) => /offloaded|buffer size/.test(line)).join("\\n");
  if (!/offloaded (\\d+)\\/\\1 layers/.test(placement) || !/WebGPU\\S* +model buffer/.test(placement)) {
    throw new Error(`wllama is not wholly on WebGPU; use a browser whose adapter has shader-f16\\n${placement}`);
  }
  const speeds = { prefill_tok_s: [], decode_tok_s: [] };
  const fixed = { temperature: 0, cache_prompt: false, ignore_eos: true };
  for (let run = 0; run < 3; run++) {
    const prefill = await engine.createCompletion({ ...fixed, prompt: "x".repeat(%d), max_tokens: 1 });
    const decode = await engine.createCompletion({ ...fixed, prompt: "x", max_tokens: %d });
    speeds.prefill_tok_s.push(prefill.timings.prompt_per_second);
    speeds.decode_tok_s.push(decode.timings.predicted_per_second);
  }
  outcome = { json: JSON.stringify(speeds) };
} catch (error) {
  outcome = { error: String(error) };
}
await fetch("outcome", { method: "POST", body: JSON.stringify(outcome) });
</script>"""
# wllama needs cross-origin isolation to use threads, and should be timed at its best.
_ISOLATION = {"Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Embedder-Policy": "require-corp"}


def measure(package: Path, model: Path, prompt_tokens: int, tokens: int) -> dict[str, Any]:
    routes = [Route("/model.gguf", FileResponse(model)), Mount("/wllama", StaticFiles(directory=package))]
    speeds = visit(Starlette(routes=routes), _PAGE % (prompt_tokens, tokens), _ISOLATION)
    return summarize({name: runs[1:] for name, runs in speeds.items()})  # The first run is a warm-up.
