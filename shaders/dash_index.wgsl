// Stores the DASH index keys of a prompt's rows before any row is scored. A workgroup takes one block of one sequence.
# import "lib/teams.wgsl" as team
{{ team.declare(teams, gpu) }}
# include "lib/step.wgsl"
# include "lib/dash.wgsl"
# include "lib/index_vectors.wgsl"
# include "lib/index_block.wgsl"

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup_id: vec3u, place: Place) {
    index_block(workgroup_id.y, workgroup_id.x, {{ team.thread(teams) }});
}
