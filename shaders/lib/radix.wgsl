// The search for the lowest score that top-k or top-p keeps. Each level is a histogram over the next bits of the
// scores' keys, of counts or of probabilities. Its bins are integers, so the order of adding cannot matter.
{{ writes("levels", "array<atomic<u32>>") }}

const BINS = 2048u;
const LEVEL_WORDS = {{ level_words }}u;  // the bins, then the Search that they were gathered under

// The cut's known high bits; how much is wanted of the keys that begin so; and the cut of a finished search.
struct Search { prefix: u32, wanted: u32, cut: u32 }

// Orders like the score. Both zeros get the same key.
fn key_of(score: f32) -> u32 {
    let bits = bitcast<u32>(score);
    return select(bits | 0x80000000u, ~bits, score < 0.0);
}

# if level == 0
fn search_so_far(thread: u32) -> Search { return Search(); }
# else
# set filter, shift, bits = levels[level - 1]
const PREVIOUS = {{ level - 1 }}u * LEVEL_WORDS;
const OWN_BINS = BINS / THREADS;

var<workgroup> running: array<u32, THREADS>;
var<workgroup> found: Search;

// Finds the bin of the previous level in which the wanted amount runs out. Every workgroup does so for itself.
fn search_so_far(thread: u32) -> Search {
    let top_bin = BINS - 1u - thread * OWN_BINS;
    var own = 0u;
    for (var i = 0u; i < OWN_BINS; i++) { own += atomicLoad(&levels[PREVIOUS + top_bin - i]); }
    var through = own;
    for (var distance = 1u; distance < THREADS; distance *= 2u) {
        running[thread] = through;
        workgroupBarrier();
        if thread >= distance { through += running[thread - distance]; }
        workgroupBarrier();
    }
    running[thread] = through;
    workgroupBarrier();

    let total = running[THREADS - 1u];
    # if shift + bits < 32
    let asked = atomicLoad(&levels[PREVIOUS + BINS + 1u]);
    # elif filter == "top_k"
    let asked = settings.top_k;
    # else
    let asked = u32(ceil(f32(total) * settings.top_p));
    # endif
    let wanted = max(min(asked, total), 1u);
    if through - own < wanted && wanted <= through {
        var left = wanted - (through - own);
        var bin = top_bin;
        for (; atomicLoad(&levels[PREVIOUS + bin]) < left; bin--) { left -= atomicLoad(&levels[PREVIOUS + bin]); }
        let prefix = atomicLoad(&levels[PREVIOUS + BINS]) | (bin << {{ shift }}u);
        # if shift == 0
        found = Search(0u, 0u, prefix);
        # else
        found = Search(prefix, left, atomicLoad(&levels[PREVIOUS + BINS + 2u]));
        # endif
    }
    workgroupBarrier();
    return found;
}
# endif
