// Makes a row's read set from its blocks' scores. The best 16 blocks all belong to the 16 threads with the best
// blocks of their own, so two rounds of ranking find them, with no sort. entmax-1.5 over those gives the priors.
# include "lib/step.wgsl"
# include "lib/routing.wgsl"
{{ reads("scores", "array<f32>") }}
{{ reads("vectors", "array<f32>") }}
{{ writes("out", "array<vec2f>") }}

const THREADS = {{ threads }}u;
const OWN = ({{ blocks }}u + THREADS - 1u) / THREADS;
const KEPT = 16u;

struct Entry { score: f32, block: u32 }

var<workgroup> bests: array<Entry, THREADS>;
var<workgroup> leaders: array<u32, KEPT>;
var<workgroup> kept: array<Entry, KEPT>;

// Blocks that are not in the running come last, and still differ, so that every rank is taken once.
fn entry(row: u32, block: u32) -> Entry {
    let running = block >= SINKS && block < candidates(frame.rows[row].position);
    return Entry(select(-1e30, scores[row * {{ blocks }}u + min(block, {{ blocks - 1 }}u)], running), block);
}

// A tie goes to the earlier block.
fn beats(a: Entry, b: Entry) -> bool { return a.score > b.score || (a.score == b.score && a.block < b.block); }

fn finalist(row: u32, index: u32) -> Entry { return entry(row, leaders[index % KEPT] + index / KEPT * THREADS); }

fn half_gap(rank: u32) -> f32 { return (kept[rank].score - kept[0].score) * 0.5; }

// For each size of support the threshold solves a quadratic. The largest size that holds is right.
fn entmax_threshold(count: u32) -> f32 {
    var sums = vec2f();
    var threshold = -1.0;
    for (var i = 0u; i < count && half_gap(i) > threshold; i++) {
        sums += vec2f(half_gap(i), half_gap(i) * half_gap(i));
        let means = sums / f32(i + 1u);
        threshold = means.x - sqrt(max(1.0 / f32(i + 1u) - (means.y - means.x * means.x), 0.0));
    }
    return threshold;
}

fn log_probability(rank: u32, threshold: f32) -> f32 {
    let above = max(half_gap(rank) - threshold, 0.0);
    return log(max(above * above, vectors[CONSTANTS + 1u]));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup_id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = workgroup_id.x;
    if row >= frame.count { return; }

    var best = entry(row, thread);
    for (var i = 1u; i < OWN; i++) {
        let other = entry(row, thread + i * THREADS);
        if beats(other, best) { best = other; }
    }
    bests[thread] = best;
    workgroupBarrier();
    var rank = 0u;
    for (var other = 0u; other < THREADS; other++) { rank += u32(beats(bests[other], best)); }
    if rank < KEPT { leaders[rank] = thread; }
    workgroupBarrier();

    // The sixteenth leader's best is a floor, under which a finalist need not be ranked.
    let least = bests[leaders[KEPT - 1u]];
    for (var index = thread; index < KEPT * OWN; index += THREADS) {
        let own = finalist(row, index);
        if beats(least, own) { continue; }
        var place = 0u;
        for (var other = 0u; other < KEPT * OWN; other++) { place += u32(beats(finalist(row, other), own)); }
        if place < KEPT { kept[place] = own; }
    }
    workgroupBarrier();

    if thread >= TOP_K { return; }
    let sinks = min(SINKS, candidates(frame.rows[row].position));
    let ranked = min(candidates(frame.rows[row].position) - sinks, KEPT);
    let chosen = min(ranked, TOP_K - sinks);
    var result = vec2f(select(-1.0, f32(thread), thread < sinks), 0.0);
    if thread >= sinks && thread - sinks < chosen {
        let threshold = entmax_threshold(ranked);
        var mean = 0.0;
        for (var i = 0u; i < chosen; i++) { mean += log_probability(i, threshold) / f32(chosen); }
        let prior = (log_probability(thread - sinks, threshold) - mean) / vectors[CONSTANTS + 2u];
        result = vec2f(f32(kept[thread - sinks].block), prior);
    }
    out[row * TOP_K + thread] = result;
}
