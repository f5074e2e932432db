// RMS normalization, a team a row.
# import "lib/quads.wgsl" as quads
# import "lib/teams.wgsl" as team
{{ team.declare(teams, gpu) }}
# include "lib/step.wgsl"
{{ quads.reader("x", cols, reads) }}
{{ reads("norm_weight", "array<f32>") }}
{{ writes("out", "array<f32>") }}
{{ team.sum("team_sum", "f32", teams) }}

const COLS = {{ cols }}u;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup_id: vec3u, place: Place) {
    if workgroup_id.x * TEAMS >= frame.count { return; }
    let thread = {{ team.thread(teams) }};
    let row = workgroup_id.x * TEAMS + thread / LANES;

    var squares = 0.0;
    for (var first = 0u; first * 4u < COLS; first += LANES) {
        let input = x_quad(min(row, frame.count - 1u), first + thread % LANES);
        squares += dot(input, input);
    }
    let factor = inverseSqrt(team_sum(squares, thread) / f32(COLS) + {{ eps }});

    if row >= frame.count { return; }
    for (var quad = thread % LANES; quad * 4u < COLS; quad += LANES) {
        let normed = x_quad(row, quad) * factor;
        # for k in range(4)
        if quad * 4u + {{ k }}u < COLS {
            let column = quad * 4u + {{ k }}u;
            out[row * COLS + column] = normed[{{ k }}] * (norm_weight[column] + {{ norm_offset }});
        }
        # endfor
    }
}
