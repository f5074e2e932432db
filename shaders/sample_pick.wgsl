// Takes the best of the blocks' tokens, and makes it the next step, so that the GPU need not wait for Python.
# set advances_step = true
# include "lib/step.wgsl"
{{ reads("leaders", "array<Leader>") }}
{{ writes("settings", "Settings") }}
{{ writes("seen", "array<u32>") }}
{{ writes("chosen", "array<u32>") }}
# include "lib/sampler.wgsl"

const NOT_FINITE = {{ NOT_FINITE }}u;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    let best = best_of_all(thread);
    if thread > 0u { return; }

    chosen[settings.index % arrayLength(&chosen)] = select(best.token, NOT_FINITE, best.broken != 0u);
    seen[best.token / 32u] |= 1u << (best.token % 32u);
    settings.index++;
    let last = step.rows[step.count - 1u];
    step.rows[0] = Row(best.token, last.position + 1u, last.start, last.position + 2u);
    step.count = 1u;
    step.taken = 0u;
}
