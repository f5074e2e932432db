// Attention for a prompt chunk. A workgroup takes one KV head, one chunk of positions and a tile of queries, which
// share its reads. A team takes four queries: its lanes split the positions to score them, then the channels to sum.
# import "lib/teams.wgsl" as team
{{ team.declare(teams, gpu) }}
# include "lib/heads.wgsl"
# include "lib/kv.wgsl"
# include "lib/online_softmax.wgsl"
# include "lib/position_bias.wgsl"
# include "lib/runs.wgsl"
{{ reads("queries", "array<Octet>") }}
{{ reads("cache", "array<PackedOctet>") }}
# set own = range((heads.octets + teams.lanes - 1) // teams.lanes)

const STRIDE = LANES * 4u;  // divides a page

// A vec4f here and in main() has one component for each of the team's queries.
var<workgroup> lane_largest: array<vec4f, THREADS>;
var<workgroup> weights: array<vec4f, TEAMS * (STRIDE + 1u)>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup_id: vec3u, place: Place) {
    let lane = place.index % LANES;
    let team = place.index / LANES;
    let chunk = workgroup_id.x;
    let kv_head = workgroup_id.y;

    // Queries are counted by row, then by head within the group.
    let first_query = workgroup_id.z * TEAMS * 4u;
    let last_query = min(first_query + TEAMS * 4u, step.count * GROUP) - 1u;
    if first_query > last_query { return; }
    let last_row = last_query / GROUP;

    let own_queries = first_query + team * 4u + vec4u(0u, 1u, 2u, 3u);
    let rows = min(own_queries, vec4u(last_query)) / GROUP;
    let heads = (FIRST_KV_HEAD + kv_head) * GROUP + own_queries % GROUP;
    let query_starts = (rows * QUERY_HEADS + heads) * OCTETS;
    var firsts: vec4u;
    var stops: vec4u;
    # for q in range(4)
    firsts[{{ q }}] = first_visible(step.rows[rows[{{ q }}]]);
    stops[{{ q }}] = step.rows[rows[{{ q }}]].start + step.rows[rows[{{ q }}]].visible;
    {% for i in own %}var values{{ q }}_{{ i }} = Octet(); {% endfor +%}
    # endfor
    # if heads.bias_buckets
    let own_slots = vec4u({% for q in "xyzw" %}step.rows[rows.{{ q }}].start + step.rows[rows.{{ q }}].position, {% endfor %});
    # endif
    var largest = vec4f(UNSEEN);
    var total = vec4f();

    for (var row = first_query / GROUP; row <= last_row;) {
        let end = end_of_run(row, last_row);
        let span = chunk_slots(first_visible(step.rows[row]), step.rows[end].start + step.rows[end].visible, chunk, STRIDE);
        let in_run = (rows >= vec4u(row)) & (rows <= vec4u(end));
        row = end + 1u;
        for (var stride = span.x; stride < span.y; stride += STRIDE) {
            let keys = key_index(kv_head, stride);
            {% for p in range(4) %}var scores{{ p }} = vec4f(); {% endfor +%}
            for (var octet = 0u; octet < OCTETS; octet++) {
                # for q in range(4)
                let query{{ q }} = queries[query_starts[{{ q }}] + octet];
                # endfor
                # for p in range(4)
                let key{{ p }} = unpack_octet(cache[keys + ({{ p }}u * LANES + lane) * OCTETS + octet]);
                # for q in range(4)
                scores{{ p }}[{{ q }}] = add_dot(scores{{ p }}[{{ q }}], query{{ q }}, key{{ p }});
                # endfor
                # endfor
            }
            var new_largest = largest;
            # for p in range(4)
            let slot{{ p }} = vec4u(stride + {{ p }}u * LANES + lane);
            # if heads.bias_buckets
            scores{{ p }} += position_biases(heads, own_slots, slot{{ p }});
            # endif
            let seen{{ p }} = (slot{{ p }} >= firsts) & (slot{{ p }} < stops) & in_run;
            new_largest = max(new_largest, select(vec4f(UNSEEN), scores{{ p }}, seen{{ p }}));
            # endfor
            lane_largest[place.index] = new_largest;
            workgroupBarrier();

            # for other in range(teams.lanes)
            new_largest = max(new_largest, lane_largest[team * LANES + {{ other }}u]);
            # endfor
            # for p in range(4)
            weights[team * (STRIDE + 1u) + {{ p }}u * LANES + lane] = select(vec4f(), exp(scores{{ p }} - new_largest), seen{{ p }});
            # endfor
            let fade = exp(largest - new_largest);
            largest = new_largest;
            total *= fade;
            # for q in range(4)
            {% for i in own %}values{{ q }}_{{ i }} *= fade[{{ q }}]; {% endfor +%}
            # endfor
            workgroupBarrier();

            for (var four = 0u; four < min(STRIDE, span.y - stride); four += 4u) {
                # for p in range(4)
                let weight{{ p }} = weights[team * (STRIDE + 1u) + four + {{ p }}u];
                total += weight{{ p }};
                # for i in own
                let value{{ p }}_{{ i }} = unpack_octet(cache[keys + VALUES + (four + {{ p }}u) * OCTETS + min({{ i }}u * LANES + lane, OCTETS - 1u)]);
                {% for q in range(4) %}values{{ q }}_{{ i }} += value{{ p }}_{{ i }} * weight{{ p }}[{{ q }}]; {% endfor +%}
                # endfor
                # endfor
            }
        }
    }

    # for q in range(4)
    if own_queries[{{ q }}] <= last_query {
        # for i in own
        # for half in (0, 1)
        emit(rows[{{ q }}], heads[{{ q }}], chunk, ({{ i }}u * LANES + lane) * 2u + {{ half }}u,
             Partial(largest[{{ q }}], total[{{ q }}], values{{ q }}_{{ i }}[{{ half }}]));
        # endfor
        # endfor
    }
    # endfor
}
