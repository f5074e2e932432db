// The attention prologue of a prompt chunk: prepares its queries, and appends its keys and values to the cache.
# import "lib/teams.wgsl" as team
{{ team.declare(teams, gpu) }}
# include "lib/heads.wgsl"
# include "lib/kv.wgsl"
# include "lib/prologue.wgsl"
{{ writes("queries", "array<Octet>") }}
{{ writes("cache", "array<PackedOctet>") }}

// Each KV head has a job for each of its queries. If the layer appends, one for its key and one for its value follow.
const JOBS = GROUP + {{ 2 if heads.appends else 0 }}u;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup_id: vec3u, place: Place) {
    let row = workgroup_id.y;
    if row >= step.count { return; }
    let thread = {{ team.thread(teams) }};

    let job = workgroup_id.x * TEAMS + thread / LANES;
    let kv_head = min(job / JOBS, KV_HEADS - 1u);
    let member = job % JOBS;
    let kind = max(member + 1u, GROUP) - GROUP;
    let index = select(FIRST_KV_HEAD + kv_head, (FIRST_KV_HEAD + kv_head) * GROUP + member, kind == QUERY);
    var octets = prepare_head(head_of(row, kind, index), true, thread);

    if job >= KV_HEADS * JOBS { return; }
    let key = key_index(kv_head, step.rows[row].start + step.rows[row].position);
    for (var octet = thread % LANES; octet < OCTETS; octet += LANES) {
        if kind == QUERY {
            queries[(row * QUERY_HEADS + index) * OCTETS + octet] = octets[octet / LANES];
        } else {
            cache[key + (kind - KEY) * VALUES + octet] = pack_octet(octets[octet / LANES]);
        }
    }
}
