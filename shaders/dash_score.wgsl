// Scores each row's candidate blocks against its index query. A team takes four blocks at a time.
// In decoding, the row's own block is never a candidate, so an extra workgroup can index that block meanwhile.
# import "lib/teams.wgsl" as team
{{ team.declare(teams, gpu) }}
# include "lib/step.wgsl"
# include "lib/dash.wgsl"
# include "lib/index_vectors.wgsl"
# if folded
# include "lib/index_block.wgsl"
# else
{{ reads("summaries", "array<vec4f>") }}
# endif
{{ writes("scores", "array<vec4f>") }}

const SHARE = {{ share }}u;
const BLOCKS = {{ blocks }}u;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup_id: vec3u, place: Place) {
    let thread = {{ team.thread(teams) }};
    let row = workgroup_id.y;
    let start = workgroup_id.x * SHARE;
    # if folded
    if start >= BLOCKS { index_block(row, 0u, thread); }
    # endif
    let stop = min(candidates(step.rows[row].position), start + SHARE);
    if row >= step.count || start >= stop { return; }

    var query = index_vector(row, QUERY, thread);
    for (var turn = start; turn < stop; turn += TEAMS * 4u) {
        let first = turn + thread / LANES * 4u;
        var four: vec4u;
        # for i in range(4)
        four[{{ i }}] = stored_at(step.rows[row].start, min(first + {{ i }}u, stop - 1u) * BLOCK) / BLOCK;
        # endfor
        var terms = vec4f();
        for (var i = 0u; i < OWN_QUADS; i++) {
            let at = four * QUADS + own_quad(i, thread);
            terms += query[i] * mat4x4f(summaries[at.x], summaries[at.y], summaries[at.z], summaries[at.w]);
        }
        let found = vectors[CONSTANTS] * bounded(team_sum(terms, thread)) * {{ dash.width ** -0.5 }};
        if first < stop && thread % LANES == 0u { scores[(row * BLOCKS + first) / 4u] = found; }
    }
}
