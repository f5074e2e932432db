// What DASH's kernels share. A router's `vectors` are q_norm, k_norm and head_cls, and then its three constants.
const INDEX_WIDTH = {{ dash.width }}u;
const BLOCK = {{ dash.block }}u;
const TOP_K = {{ dash.top_k }}u;
const SINKS = {{ dash.sink_blocks }}u;
const CONSTANTS = 3u * INDEX_WIDTH;

fn window_start(position: u32) -> u32 { return max(position + 1u, {{ dash.window }}u) - {{ dash.window }}u; }

// The number of blocks that a router may choose from: those that begin before the window.
fn candidates(position: u32) -> u32 { return (window_start(position) + BLOCK - 1u) / BLOCK; }

// Where the index key of a sequence's position is stored. Dividing that by BLOCK gives its block's summary.
fn stored_at(start: u32, position: u32) -> u32 {
    return step.pages[(start + position) / {{ PAGE }}u].full * {{ PAGE }}u + position % {{ PAGE }}u;
}
