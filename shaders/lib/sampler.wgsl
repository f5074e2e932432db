// What the sampler's kernels share. Most take one row and one block of the vocabulary: every BLOCKS-th run of THREADS
// tokens. pyweb/nn/ops/sampler.py describes the settings, of which each seat has its own.
# include "lib/step.wgsl"
{{ Settings_struct }}

const VOCABULARY = {{ vocabulary }}u;
const THREADS = {{ threads }}u;
const BLOCKS = {{ blocks }}u;
const LOWEST = -3e38;

var<private> inverse_temperature = 1.0;

// The best token of a set. `mass` is the set's total probability divided by this token's, and `broken` says that one
// of its logits was not finite.
struct Candidate { score: f32, token: u32, mass: f32, broken: u32 }
const NO_CANDIDATE = Candidate(LOWEST, 0u, 0.0, 0u);

// The logarithm of a token's probability relative to the best token's.
fn gap(score: f32, best: f32) -> f32 { return max(score - best, -1e18) * inverse_temperature; }

// A tie goes to the lower token.
fn better(a: Candidate, b: Candidate) -> Candidate {
    let b_wins = b.score > a.score || (b.score == a.score && b.token < a.token);
    let score = max(a.score, b.score);
    # if sums_mass
    let mass = a.mass * exp(gap(a.score, score)) + b.mass * exp(gap(b.score, score));
    # else
    let mass = 0.0;
    # endif
    return Candidate(score, select(a.token, b.token, b_wins), mass, a.broken | b.broken);
}

{{ writes("next", "array<u32>") if clears }}

// Empties the histogram that the next kernel fills, if there is one.
fn clear_next(row: u32, block: u32, thread: u32) {
    # if clears
    for (var i = block * THREADS + thread; i < {{ BINS }}u; i += BLOCKS * THREADS) { next[row * {{ HISTOGRAM_WORDS }}u + i] = 0u; }
    # endif
}

var<workgroup> candidates: array<Candidate, THREADS>;

// Reduces every thread's candidate to the workgroup's best, which each thread gets back.
fn best_of_workgroup(own: Candidate, thread: u32) -> Candidate {
    workgroupBarrier();
    candidates[thread] = own;
    # for left in (64, 16, 4, 1) if left < threads
    workgroupBarrier();
    if thread < {{ left }}u {
        candidates[thread] = better(
            better(candidates[thread], candidates[thread + {{ left }}u]),
            better(candidates[thread + {{ 2 * left }}u], candidates[thread + {{ 3 * left }}u]),
        );
    }
    # endfor
    workgroupBarrier();
    return candidates[0];
}

# if merges_blocks is defined
{{ reads("block_bests", "array<Candidate>") }}

// The best of a row's blocks.
fn best_of_all(row: u32, thread: u32) -> Candidate {
    var own = NO_CANDIDATE;
    if thread < BLOCKS { own = block_bests[row * BLOCKS + thread]; }
    return best_of_workgroup(own, thread);
}
# endif

// Where a row's result goes. The rounds of one submit follow each other.
fn result_index(row: u32) -> u32 { return (step.round * step.count + row) * {{ result_words }}u; }

// Where a mask begins in the buffer of masks: first its edges, and then its bits.
const EDGE_WORDS = {{ 2 * MASK_EDGES }}u;
fn mask_index(slot: u32) -> u32 { return {{ MAX_SEQUENCES }}u + slot * (EDGE_WORDS + (VOCABULARY + 31u) / 32u); }
