// One level of the radix select in lib/radix.wgsl: a histogram of the tokens whose higher bits match the threshold's.
{{ reads("settings", "Settings") }}
{{ reads("scores", "array<f32>") }}
{{ reads("leaders", "array<Leader>") }}
{{ writes("histogram", "array<atomic<u32>>") }}
# include "lib/sampler.wgsl"
# include "lib/radix.wgsl"
# set filter, shift, bits = levels[level]

const KNOWN_BITS = {{ 2 ** 32 - 2 ** (shift + bits) }}u;

var<workgroup> bins: array<atomic<u32>, BINS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) block: vec3u, @builtin(local_invocation_index) thread: u32) {
    clear_next(block.x, thread);
    // wgpu does not clear workgroup memory, whatever the standard says.
    for (var bin = thread; bin < BINS; bin += THREADS) { atomicStore(&bins[bin], 0u); }
    workgroupBarrier();
    # if filter == "top_p"
    let best = best_of_all(thread);
    # endif
    let search = search_so_far(thread);
    if block.x == 0u && thread == 0u {
        atomicStore(&histogram[BINS], search.prefix);
        atomicStore(&histogram[BINS + 1u], search.wanted);
        atomicStore(&histogram[BINS + 2u], search.cut);
    }

    for (var first = block.x * THREADS + thread; first < VOCABULARY; first += 4u * BLOCKS * THREADS) {
        let tokens = four_tokens(first);
        let four = four_scores(tokens);
        # for i in range(4)
        let key{{ i }} = key_of(four[{{ i }}]);
        if tokens[{{ i }}] < VOCABULARY && key{{ i }} >= search.cut && (key{{ i }} & KNOWN_BITS) == search.prefix {
            # if filter == "top_p"
            let amount = u32(round(exp(gap(four[{{ i }}], best.score)) / best.mass * 0x1p31f));
            # else
            let amount = 1u;
            # endif
            if amount > 0u { atomicAdd(&bins[(key{{ i }} >> {{ shift }}u) % {{ 2 ** bits }}u], amount); }
        }
        # endfor
    }
    workgroupBarrier();
    for (var bin = thread; bin < BINS; bin += THREADS) {
        let amount = atomicLoad(&bins[bin]);
        if amount > 0u { atomicAdd(&histogram[bin], amount); }
    }
}
