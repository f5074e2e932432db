// Writes attention's results: to the output, or to a buffer of partial results if the context was split into chunks.
# include "lib/activations.wgsl"

const CHUNKS = {{ chunks }}u;
const QUADS = OCTETS * 2u;
const UNSEEN = -1e30;  // stands in for minus infinity, which WGSL lacks

// An online softmax: the largest score so far, and the sums of weights and of weighted values relative to it.
struct Partial { largest: f32, total: f32, values: vec4f }

fn combine(a: Partial, b: Partial) -> Partial {
    let largest = max(a.largest, b.largest);
    let weights = exp(vec2f(a.largest, b.largest) - largest);
    return Partial(largest, a.total * weights.x + b.total * weights.y, a.values * weights.x + b.values * weights.y);
}

// A chunk's partial result is stored as its quads of values, then its largest score and its total.
fn partial_index(row: u32, head: u32, chunk: u32) -> u32 {
    return ((row * QUERY_HEADS + head) * CHUNKS + chunk) * (QUADS + 1u);
}

# if chunks == 1 or merges is defined
{{ reads("qkv", "array<f32>") if (heads.gated or heads.head_gates) and reads_qkv is not defined }}
{{ writes("out", "array<f32>") }}

fn emit(row: u32, head: u32, chunk: u32, quad: u32, result: Partial) {
    # for k in range(4)
    if quad * 4u + {{ k }}u < WIDTH {
        let channel = quad * 4u + {{ k }}u;
        # if heads.head_gates
        let gate = sigmoid(qkv[row * PROJECTED + {{ heads.first_head_gate }}u + head]);
        # elif heads.gated
        let gate = sigmoid(qkv[row * PROJECTED + head * QUERY_STRIDE + WIDTH + channel]);
        # else
        let gate = 1.0;
        # endif
        out[(row * QUERY_HEADS + head) * WIDTH + channel] = result.values[{{ k }}] / result.total * gate;
    }
    # endfor
}
# else
{{ writes("partials", "array<vec4f>") }}

fn emit(row: u32, head: u32, chunk: u32, quad: u32, result: Partial) {
    let first = partial_index(row, head, chunk);
    if quad < QUADS { partials[first + quad] = result.values; }
    if quad == 0u { partials[first + QUADS] = vec4f(result.largest, result.total, 0.0, 0.0); }
}
# endif

// Shares the slots from `first` to `stop` among this dispatch's chunks, in whole and aligned strides.
// Returns the range of `chunk`.
fn chunk_slots(first: u32, stop: u32, chunk: u32, stride: u32) -> vec2u {
    const SHARES = {{ own_chunks | default(chunks) }}u;
    let start = first / stride * stride;
    let share = (stop - start + SHARES * stride - 1u) / (SHARES * stride) * stride;
    return vec2u(start + chunk * share, min(start + (chunk + 1u) * share, stop));
}
