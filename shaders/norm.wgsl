// RMS or layer normalization, with an optional gate, residual and scale. A workgroup takes a row, or one part of a row.
// The parts are heads that share their weights, or else lie between `cuts`, and then the last one is only copied.
# import "lib/teams.wgsl" as team
{{ team.declare(teams, gpu) }}
# include "lib/step.wgsl"
# include "lib/activations.wgsl"
{{ reads("x", "array<f32>") }}
{{ reads("norm_weight", "array<f32>") }}
{{ reads("bias", "array<f32>") if bias }}
{{ reads("gates", "array<f32>") if gates }}
{{ reads("residual", "array<f32>") if residual }}
{{ reads("scale", "array<f32>") if scale }}
{{ writes("out", "array<f32>") }}
{{ team.sum("team_sum", "f32", teams) }}

var<workgroup> team_totals: array<f32, TEAMS>;

fn workgroup_sum(own_sum: f32, thread: u32) -> f32 {
    let total = team_sum(own_sum, thread);
    workgroupBarrier();
    if thread % LANES == 0u { team_totals[thread / LANES] = total; }
    workgroupBarrier();
    return {% for other in range(teams.count) %}{{ " + " if other }}team_totals[{{ other }}]{% endfor %};
}

// Reads four of a thread's columns at once, so that their loads overlap. Those past the end give `otherwise`.
fn four_from(first: u32, cols: u32, column: u32, otherwise: f32) -> vec4f {
    let columns = column + vec4u(0u, 1u, 2u, 3u) * THREADS;
    let at = first + min(columns, vec4u(cols - 1u));
    return select(vec4f(otherwise), vec4f(x[at.x], x[at.y], x[at.z], x[at.w]), columns < vec4u(cols));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, place: Place) {
    if workgroup.y >= step.count { return; }
    let thread = {{ team.thread(teams) }};
    # if cuts
    var cuts = array({% for cut in cuts %}{{ cut }}u, {% endfor %});
    let first_weight = cuts[workgroup.x];
    let cols = cuts[workgroup.x + 1u] - first_weight;
    let first = workgroup.y * {{ width }}u + first_weight;
    if first_weight == {{ weights }}u {
        for (var column = thread; column < cols; column += THREADS) { out[first + column] = x[first + column]; }
        return;
    }
    # else
    const first_weight = 0u;
    const cols = {{ weights }}u;
    let first = workgroup.y * {{ width }}u + workgroup.x * cols;
    # endif

    var mean = 0.0;
    # if bias
    for (var turn = 0u; turn < cols; turn += 4u * THREADS) { mean += dot(four_from(first, cols, turn + thread, 0.0), vec4f(1.0)); }
    mean = workgroup_sum(mean, thread) / f32(cols);
    # endif
    var squares = 0.0;
    for (var turn = 0u; turn < cols; turn += 4u * THREADS) {
        let deviations = four_from(first, cols, turn + thread, mean) - mean;
        squares += dot(deviations, deviations);
    }
    let factor = inverseSqrt(workgroup_sum(squares, thread) / f32(cols) + {{ eps }});

    for (var column = thread; column < cols; column += THREADS) {
        var value = (x[first + column] - mean) * factor * (norm_weight[first_weight + column] + {{ norm_offset }});
        # if gates
        value *= silu(gates[workgroup.y * {{ gates[1] }}u + {{ gates[0] }}u + workgroup.x * cols + column]);
        # endif
        out[first + column] = (value{{ " + bias[column]" if bias }}{{ " + residual[first + column]" if residual }}){{ " * scale[0]" if scale }};
    }
}
