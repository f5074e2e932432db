// One level of the radix select in lib/radix.wgsl: a histogram of the tokens whose higher bits match the threshold's.
{{ reads("settings", "array<Settings>") }}
{{ reads("scores", "array<f32>") }}
# set merges_blocks = true
{{ writes("histogram", "array<atomic<u32>>") }}
# include "lib/sampler.wgsl"
# include "lib/radix.wgsl"
# set filter, shift, bits = levels[level]

const KNOWN_BITS = {{ 2 ** 32 - 2 ** (shift + bits) }}u;

var<workgroup> bins: array<atomic<u32>, BINS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) block: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = block.y;
    if row >= step.count { return; }
    let seat = step.rows[row].seat;
    inverse_temperature = settings[seat].inverse_temperature;
    let first_bin = row * {{ HISTOGRAM_WORDS }}u;
    clear_next(row, block.x, thread);
    let search = search_so_far(row, seat, thread);
    if block.x == 0u && thread == 0u {
        atomicStore(&histogram[first_bin + BINS], search.prefix);
        atomicStore(&histogram[first_bin + BINS + 1u], search.wanted);
        atomicStore(&histogram[first_bin + BINS + 2u], search.cut);
    }
    if !uses_{{ filter }}(seat) { return; }

    // wgpu does not clear workgroup memory, whatever the standard says.
    for (var bin = thread; bin < BINS; bin += THREADS) { atomicStore(&bins[bin], 0u); }
    workgroupBarrier();
    # if filter == "top_p"
    let best = best_of_all(row, thread);
    # endif

    for (var first = block.x * THREADS + thread; first < VOCABULARY; first += 4u * BLOCKS * THREADS) {
        let tokens = four_tokens(first);
        let four = four_scores(row, tokens);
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
        if amount > 0u { atomicAdd(&histogram[first_bin + bin], amount); }
    }
}
