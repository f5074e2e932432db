// Picks the blocks that a row reads, by their scores. The KEPT best blocks all belong to the KEPT threads whose own
// best blocks rank highest, so two rounds of ranking find them without a sort.
// entmax-1.5 over those gives each block's prior, a bias on its attention scores.
// A token waits for this one workgroup in every layer, so loops are unrolled to let their loads overlap.
# include "lib/step.wgsl"
# include "lib/dash.wgsl"
{{ reads("scores", "array<f32>") }}
{{ reads("vectors", "array<f32>") }}
{{ writes("out", "array<vec2f>") }}

const THREADS = {{ threads }}u;
const BLOCKS = {{ blocks }}u;
const KEPT = {{ DASH_CANDIDATES }}u;
const MAX_FINALISTS = (BLOCKS + THREADS - 1u) / THREADS * KEPT;

struct Entry { score: f32, block: u32 }

var<workgroup> contest: array<Entry, max(THREADS, MAX_FINALISTS)>;
var<workgroup> leaders: array<u32, KEPT>;
var<workgroup> kept: array<Entry, KEPT>;

// Blocks that are not candidates get the lowest score. Their numbers break the ties, so no two share a rank.
fn entry(row: u32, block: u32, count: u32) -> Entry {
    return Entry(select(-1e30, scores[row * BLOCKS + min(block, BLOCKS - 1u)], (block >= SINKS) & (block < count)), block);
}

// A tie goes to the earlier block. `&` and `|` do not branch.
fn beats(a: Entry, b: Entry) -> bool { return (a.score > b.score) | ((a.score == b.score) & (a.block < b.block)); }

fn better(a: Entry, b: Entry) -> Entry { return Entry(max(a.score, b.score), select(b.block, a.block, beats(a, b))); }

fn rank_among(entries: u32, own: Entry) -> u32 {
    var rank = 0u;
    for (var first = 0u; first < entries; first += KEPT) {
        # for i in range(DASH_CANDIDATES)
        rank += u32(beats(contest[first + {{ i }}u], own));
        # endfor
    }
    return rank;
}

fn half_gap(rank: u32) -> f32 { return max(kept[rank].score - kept[0].score, -1e4) * 0.5; }

// Each size of entmax's support gives a threshold, as the root of a quadratic. The largest valid size is right.
fn entmax_threshold() -> f32 {
    var sums = vec2f();
    var threshold = -1.0;
    # for i in range(DASH_CANDIDATES)
    {
        let gap = half_gap({{ i }}u);
        sums += vec2f(gap, gap * gap);
        let means = sums * {{ 1 / (i + 1) }};
        let solved = means.x - sqrt(max({{ 1 / (i + 1) }} - (means.y - means.x * means.x), 0.0));
        threshold = select(threshold, solved, gap > threshold);
    }
    # endfor
    return threshold;
}

fn log_probability(rank: u32, threshold: f32, least: f32) -> f32 {
    let above = max(half_gap(rank) - threshold, 0.0);
    return log(max(above * above, least));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup_id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = workgroup_id.x;
    if row >= step.count { return; }
    let count = candidates(step.rows[row].position);
    let least = vectors[CONSTANTS + 1u];
    let sigma = vectors[CONSTANTS + 2u];

    var best = entry(row, thread, count);
    for (var first = THREADS; first < count; first += 8u * THREADS) {
        # for i in range(8)
        best = better(best, entry(row, first + {{ i }}u * THREADS + thread, count));
        # endfor
    }
    contest[thread] = best;
    workgroupBarrier();
    let rank = rank_among(THREADS, best);
    if rank < KEPT { leaders[rank] = thread; }
    workgroupBarrier();

    let finalists = (max(count, 1u) + THREADS - 1u) / THREADS * KEPT;
    for (var index = thread; index < finalists; index += THREADS) {
        contest[index] = entry(row, leaders[index % KEPT] + index / KEPT * THREADS, count);
    }
    workgroupBarrier();
    for (var index = thread; index < finalists; index += THREADS) {
        let place = rank_among(finalists, contest[index]);
        if place < KEPT { kept[place] = contest[index]; }
    }
    workgroupBarrier();

    if thread >= TOP_K { return; }
    let sinks = min(SINKS, count);
    let chosen = min(count, TOP_K) - sinks;
    var result = vec2f(select(-1.0, f32(thread), thread < sinks), 0.0);
    if thread >= sinks && thread - sinks < chosen {
        let threshold = entmax_threshold();
        var sum = 0.0;
        # for i in range(dash.top_k - dash.sink_blocks)
        sum += select(0.0, log_probability({{ i }}u, threshold, least), {{ i }}u < chosen);
        # endfor
        let prior = (log_probability(thread - sinks, threshold, least) - sum / f32(chosen)) / sigma;
        result = vec2f(f32(kept[thread - sinks].block), prior);
    }
    out[row * TOP_K + thread] = result;
}
