// A short causal convolution: LFM's, which is gated on both sides, or else the delta rule's, which a SiLU follows.
// A thread takes one channel of some of a sequence's rows. A sequence's state has its last inputs from `history` on.
# include "lib/step.wgsl"
# include "lib/activations.wgsl"
{{ reads("projected", "array<f32>") }}
{{ reads("taps", "array<f32>") }}
{{ reads("bias", "array<f32>") if bias }}
{{ writes("state", "array<f32>") }}
{{ writes("out", "array<f32>") }}

const CHANNELS = {{ channels }}u;
const TAPS = {{ taps }}u;
const WIDTH = {{ width }}u;
const ROWS = {{ rows }}u;  // at least TAPS - 1, so that only a channel's first thread meets the history

// The rows of one sequence, and where its last inputs are in the state.
struct Span { first: u32, count: u32, history: u32 }

// One input of the convolution. `index` counts the TAPS - 1 remembered inputs first, and then the sequence's rows.
fn input(span: Span, index: u32, channel: u32) -> f32 {
    if index >= TAPS - 1u {
        let at = (span.first + index - (TAPS - 1u)) * WIDTH + channel;
        return projected[at]{{ " * projected[at + 2u * CHANNELS]" if gated }};
    }
    return select(state[span.history + index * CHANNELS + channel], 0.0, step.rows[span.first].position == 0u);
}

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) grid: vec3u) {
    let channel = id.x;
    if channel >= CHANNELS || id.y >= step.sequences { return; }
    let first = step.firsts[id.y];
    let page = step.pages[step.rows[first].start / {{ PAGE }}u].state;
    let span = Span(first, step.firsts[id.y + 1u] - first, page * {{ state }}u + {{ history }}u);
    for (var run = id.z * ROWS; run < span.count; run += grid.z * ROWS) {
        for (var row = run; row < min(run + ROWS, span.count); row++) {
            var sum = {{ "bias[channel]" if bias else "0.0" }};
            # for tap in range(taps)
            sum += taps[channel * TAPS + {{ tap }}u] * input(span, row + {{ tap }}u, channel);
            # endfor
            # if gated
            out[(first + row) * CHANNELS + channel] = sum * projected[(first + row) * WIDTH + CHANNELS + channel];
            # else
            out[(first + row) * CHANNELS + channel] = silu(sum);
            # endif
        }
    }
    if id.z == 0u {
        for (var i = 0u; i + 1u < TAPS; i++) { state[span.history + i * CHANNELS + channel] = input(span, span.count + i, channel); }
    }
}
