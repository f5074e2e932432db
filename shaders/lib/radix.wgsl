// The search for the lowest score that top-k or top-p keeps. Each level is a histogram over the next bits of the
// scores' keys, of counts or of probabilities. Its bins are integers, so the order of adding cannot matter.
const BINS = 2048u;  // a histogram is its bins, and then the Search that they were gathered under

// The cut's known high bits; how much is wanted of the keys that begin so; and the cut of a finished search.
struct Search { prefix: u32, wanted: u32, cut: u32 }

// A thread takes four of its tokens a turn, so that their loads overlap.
fn four_tokens(first: u32) -> vec4u { return first + vec4u(0u, 1u, 2u, 3u) * BLOCKS * THREADS; }

fn four_scores(tokens: vec4u) -> vec4f {
    let at = min(tokens, vec4u(VOCABULARY - 1u));
    return vec4f(scores[at.x], scores[at.y], scores[at.z], scores[at.w]);
}

// Orders like the score. Both zeros get the same key.
fn key_of(score: f32) -> u32 {
    let bits = bitcast<u32>(score);
    return select(bits | 0x80000000u, ~bits, score < 0.0);
}

# if level == 0
fn search_so_far(thread: u32) -> Search { return Search(); }
# else
# set filter, shift, bits = levels[level - 1]
// Bound as plain quads: every workgroup reads all of it, and atomic loads would queue up one by one.
{{ reads("previous", "array<vec4u>") }}

const OWN_BINS = BINS / THREADS;
const RUN = {{ (threads ** 0.5) | int }}u;  // threads to a run, and runs to a workgroup

var<workgroup> thread_totals: array<u32, THREADS>;
var<workgroup> run_totals: array<u32, RUN>;
var<workgroup> found: Search;

// Finds the bin of the previous level in which the wanted amount runs out. Every workgroup does so for itself.
fn search_so_far(thread: u32) -> Search {
    let earlier = Search(previous[BINS / 4u].x, previous[BINS / 4u].y, previous[BINS / 4u].z);
    let top_quad = (BINS - thread * OWN_BINS) / 4u - 1u;
    var own = 0u;
    for (var i = 0u; i < OWN_BINS / 4u; i++) { own += dot(previous[top_quad - i], vec4u(1u)); }

    // How much lies in the bins above this thread's: first within its run, then in the runs before.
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
    let asked = settings.top_k;
    # else
    let asked = u32(ceil(f32(total) * settings.top_p));
    # endif
    let wanted = max(min(asked, total), 1u);
    if above < wanted && wanted <= above + own {
        var left = wanted - above;
        var bin = top_quad * 4u + 3u;
        for (; previous[bin / 4u][bin % 4u] < left; bin--) { left -= previous[bin / 4u][bin % 4u]; }
        let prefix = earlier.prefix | (bin << {{ shift }}u);
        # if shift == 0
        found = Search(0u, 0u, prefix);
        # else
        found = Search(prefix, left, earlier.cut);
        # endif
    }
    workgroupBarrier();
    return found;
}
# endif
