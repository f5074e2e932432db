// RMS or layer normalization, with an optional gate and residual. A workgroup takes a row, or one head of a row.
# import "lib/teams.wgsl" as team
{{ team.declare(teams, gpu) }}
# include "lib/step.wgsl"
# include "lib/activations.wgsl"
{{ reads("x", "array<f32>") }}
{{ reads("norm_weight", "array<f32>") }}
{{ reads("bias", "array<f32>") if centered }}
{{ reads("gates", "array<f32>") if gates }}
{{ reads("residual", "array<f32>") if residual }}
{{ writes("out", "array<f32>") }}
{{ team.sum("team_sum", "f32", teams) }}

const COLS = {{ cols }}u;

var<workgroup> team_totals: array<f32, TEAMS>;

fn workgroup_mean(own_sum: f32, thread: u32) -> f32 {
    let total = team_sum(own_sum, thread);
    workgroupBarrier();
    if thread % LANES == 0u { team_totals[thread / LANES] = total; }
    workgroupBarrier();
    return ({% for other in range(teams.count) %}{{ " + " if other }}team_totals[{{ other }}]{% endfor %}) / f32(COLS);
}

// Reads four of a thread's columns at once, so that their loads overlap. Those past the end give `otherwise`.
fn four_from(first: u32, column: u32, otherwise: f32) -> vec4f {
    let columns = column + vec4u(0u, 1u, 2u, 3u) * THREADS;
    let at = first + min(columns, vec4u(COLS - 1u));
    return select(vec4f(otherwise), vec4f(x[at.x], x[at.y], x[at.z], x[at.w]), columns < vec4u(COLS));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, place: Place) {
    if workgroup.y >= step.count { return; }
    let thread = {{ team.thread(teams) }};
    let first = (workgroup.y * {{ heads }}u + workgroup.x) * COLS;

    var mean = 0.0;
    # if centered
    for (var turn = 0u; turn < COLS; turn += 4u * THREADS) { mean += dot(four_from(first, turn + thread, 0.0), vec4f(1.0)); }
    mean = workgroup_mean(mean, thread);
    # endif
    var squares = 0.0;
    for (var turn = 0u; turn < COLS; turn += 4u * THREADS) {
        let deviations = four_from(first, turn + thread, mean) - mean;
        squares += dot(deviations, deviations);
    }
    let factor = inverseSqrt(workgroup_mean(squares, thread) + {{ eps }});

    for (var column = thread; column < COLS; column += THREADS) {
        var value = (x[first + column] - mean) * factor * (norm_weight[column] + {{ norm_offset }});
        # if gates
        value *= silu(gates[workgroup.y * {{ gates[1] }}u + {{ gates[0] }}u + workgroup.x * COLS + column]);
        # endif
        out[first + column] = value{{ " + bias[column]" if centered }}{{ " + residual[first + column]" if residual }};
    }
}
