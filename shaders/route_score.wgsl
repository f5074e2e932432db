// Scores each row's candidate blocks against its index query, a team a block.
# import "lib/teams.wgsl" as team
{{ team.declare(teams, gpu) }}
# include "lib/step.wgsl"
# include "lib/routing.wgsl"
{{ reads("queries", "array<vec4f>") }}
{{ reads("summaries", "array<vec4f>") }}
{{ reads("vectors", "array<f32>") }}
{{ writes("scores", "array<f32>") }}
{{ team.sum("team_sum", "f32", teams) }}

const QUADS = INDEX_WIDTH / 4u;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup_id: vec3u, place: Place) {
    let row = workgroup_id.y;
    let count = candidates(frame.rows[row].position);
    if row >= frame.count || workgroup_id.x * TEAMS >= count { return; }
    let thread = {{ team.thread(teams) }};
    let block = workgroup_id.x * TEAMS + thread / LANES;

    var own = 0.0;
    for (var turn = 0u; turn < QUADS; turn += LANES) {
        let quad = min(turn + thread % LANES, QUADS - 1u);
        let product = dot(queries[row * QUADS + quad], summaries[min(block, count - 1u) * QUADS + quad]);
        own += select(0.0, product, turn + thread % LANES < QUADS);
    }
    let score = vectors[CONSTANTS] * bounded(team_sum(own, thread)) * {{ routing.width ** -0.5 }};
    if block < count && thread % LANES == 0u { scores[row * {{ blocks }}u + block] = score; }
}
