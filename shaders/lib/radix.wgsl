// A radix select for the threshold of top-k or top-p: the lowest score that the filter keeps. Each level makes a
// histogram over the next bits of the scores, of counts for top-k and of probabilities for top-p. The bins are
// integers, so the result does not depend on the order in which threads add to them.
const BINS = {{ BINS }}u;  // a histogram's buffer holds its bins, and then the Search so far

// `prefix` is the threshold's bits that are known so far, and `wanted` the count or probability still to be kept among
// the scores with that prefix. `cut` is the threshold of the last filter that was finished.
struct Search { prefix: u32, wanted: u32, cut: u32 }

// A program searches for the filters of all its rows, and each row skips those that it does not use.
fn uses_top_k(seat: u32) -> bool { return settings[seat].top_k > 0u; }
fn uses_top_p(seat: u32) -> bool { return settings[seat].top_p < 1.0; }

// A thread takes four of its tokens at a time, so that their loads overlap.
fn four_tokens(first: u32) -> vec4u { return first + vec4u(0u, 1u, 2u, 3u) * BLOCKS * THREADS; }

fn four_scores(row: u32, tokens: vec4u) -> vec4f {
    let at = row * VOCABULARY + min(tokens, vec4u(VOCABULARY - 1u));
    return vec4f(scores[at.x], scores[at.y], scores[at.z], scores[at.w]);
}

// An integer that sorts as the score does. Both zeros get the same key.
fn key_of(score: f32) -> u32 {
    let bits = bitcast<u32>(score);
    return select(bits | 0x80000000u, ~bits, score < 0.0);
}

# if level == 0
fn search_so_far(row: u32, seat: u32, thread: u32) -> Search { return Search(); }
# else
# set filter, shift, bits = levels[level - 1]
// The previous histogram is bound without atomics, since every workgroup reads all of it and atomic loads are serial.
{{ reads("previous", "array<vec4u>") }}

const OWN_BINS = BINS / THREADS;
const RUN = {{ (threads ** 0.5) | int }}u;  // the prefix sum has two levels: RUN runs of RUN threads

var<workgroup> thread_totals: array<u32, THREADS>;
var<workgroup> run_totals: array<u32, RUN>;
// One thread finds the Search and all read it. Without atomics, wgpu on Metal is known to give garbage for that.
var<workgroup> found: array<atomic<u32>, 3>;

// Walks the previous histogram from the top to the bin that holds the threshold. Every workgroup repeats this work.
fn search_so_far(row: u32, seat: u32, thread: u32) -> Search {
    let end = (row * {{ HISTOGRAM_WORDS }}u + BINS) / 4u;
    let earlier = Search(previous[end].x, previous[end].y, previous[end].z);
    if !uses_{{ filter }}(seat) { return earlier; }
    let top_quad = end - thread * OWN_BINS / 4u - 1u;
    var own = 0u;
    for (var i = 0u; i < OWN_BINS / 4u; i++) { own += dot(previous[top_quad - i], vec4u(1u)); }

    // A prefix sum gives the total of the bins above this thread's: within its run, and then in the earlier runs.
    thread_totals[thread] = own;
    workgroupBarrier();
    var above = 0u;
    for (var i = 0u; i < RUN; i++) { above += select(0u, thread_totals[thread / RUN * RUN + i], i < thread % RUN); }
    if thread % RUN == RUN - 1u { run_totals[thread / RUN] = above + own; }
    workgroupBarrier();
    var total = 0u;
    for (var run = 0u; run < RUN; run++) {
        total += run_totals[run];
        above += select(0u, run_totals[run], run < thread / RUN);
    }

    # if shift + bits < 32
    let asked = earlier.wanted;
    # elif filter == "top_k"
    let asked = settings[seat].top_k;
    # else
    let asked = u32(ceil(f32(total) * settings[seat].top_p));
    # endif
    let wanted = max(min(asked, total), 1u);
    if above < wanted && wanted <= above + own {
        var left = wanted - above;
        var bin = top_quad * 4u + 3u;
        for (; previous[bin / 4u][bin % 4u] < left; bin--) { left -= previous[bin / 4u][bin % 4u]; }
        let prefix = earlier.prefix | ((bin - row * {{ HISTOGRAM_WORDS }}u) << {{ shift }}u);
        # if shift == 0
        let search = vec3u(0u, 0u, prefix);
        # else
        let search = vec3u(prefix, left, earlier.cut);
        # endif
        for (var i = 0u; i < 3u; i++) { atomicStore(&found[i], search[i]); }
    }
    workgroupBarrier();
    return Search(atomicLoad(&found[0]), atomicLoad(&found[1]), atomicLoad(&found[2]));
}
# endif
