// Normalizes and rotates each row's index query and index key, a team each, and stores the key.
# import "lib/teams.wgsl" as team
{{ team.declare(teams, gpu) }}
# include "lib/step.wgsl"
# include "lib/routing.wgsl"
{{ reads("projected", "array<f32>") }}
{{ reads("vectors", "array<f32>") }}
{{ reads("rotations", "array<vec2f>") }}
{{ writes("queries", "array<f32>") }}
{{ writes("keys", "array<f32>") }}
{{ team.sum("team_sum", "f32", teams) }}

const PAIRS = INDEX_WIDTH / 2u;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup_id: vec3u, place: Place) {
    let thread = {{ team.thread(teams) }};
    let job = workgroup_id.x * TEAMS + thread / LANES;
    let row = min(job / 2u, frame.count - 1u);
    let is_key = job % 2u;
    let first = (row * 2u + is_key) * INDEX_WIDTH;

    var squares = 0.0;
    for (var turn = 0u; turn < INDEX_WIDTH; turn += LANES) {
        let channel = turn + thread % LANES;
        let value = select(0.0, projected[first + min(channel, INDEX_WIDTH - 1u)], channel < INDEX_WIDTH);
        squares += value * value;
    }
    let factor = inverseSqrt(team_sum(squares, thread) / f32(INDEX_WIDTH) + {{ routing.eps }});
    if job >= 2u * frame.count { return; }

    let position = frame.rows[row].position;
    for (var pair = thread % LANES; pair < PAIRS; pair += LANES) {
        let weights = 1.0 + vec2f(vectors[is_key * INDEX_WIDTH + pair], vectors[is_key * INDEX_WIDTH + pair + PAIRS]);
        let normed = vec2f(projected[first + pair], projected[first + pair + PAIRS]) * factor * weights;
        let turn = rotations[position * PAIRS + pair];
        let rotated = vec2f(bounded(normed.x * turn.x - normed.y * turn.y), bounded(dot(normed.yx, turn)));
        if is_key == 1u {
            keys[position * INDEX_WIDTH + pair] = rotated.x;
            keys[position * INDEX_WIDTH + pair + PAIRS] = rotated.y;
        } else {
            queries[row * INDEX_WIDTH + pair] = rotated.x;
            queries[row * INDEX_WIDTH + pair + PAIRS] = rotated.y;
        }
    }
}
