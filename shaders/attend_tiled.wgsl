// Attention for a prompt chunk as two tiled products, a page of the cache at a time. Keys and values become f32 once,
// in workgroup memory. A team takes a few queries: its lanes split the positions to score them, then the channels to sum.
# import "lib/teams.wgsl" as team
{{ team.declare(teams, gpu) }}
# include "lib/heads.wgsl"
# include "lib/kv.wgsl"
# include "lib/online_softmax.wgsl"
# include "lib/runs.wgsl"
{{ reads("queries", "array<vec4f>") }}
{{ reads("cache", "array<PackedOctet>") }}
# set fours = range(own_queries // 4)
# set positions = range(PAGE // teams.lanes)
# set channels = range(heads.octets * 2 // teams.lanes)
# set value_slots = 256 // heads.octets

const FOURS = {{ own_queries // 4 }}u;
const QUERIES = TEAMS * FOURS * 4u;
const LINE = QUERIES / 4u + 1u;  // a position's weights, and a spare place that keeps lines in different banks
const VALUE_SLOTS = {{ value_slots }}u;

// First eight quads of each query and key, and then each position's weights for the queries.
var<workgroup> tile: array<vec4f, max(8u * (QUERIES + PAGE), PAGE * LINE)>;
// First each thread's largest scores, and then the values of a few positions.
var<workgroup> values: array<vec4f, max(THREADS * FOURS, VALUE_SLOTS * QUADS)>;

fn add_quad_dot(sum: f32, a: vec4f, b: vec4f) -> f32 { return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

fn query_start(query: u32, first_head: u32) -> u32 { return (query / GROUP * QUERY_HEADS + first_head + query % GROUP) * QUADS; }

{# These two load what a loop's next iteration will stage, so that the arithmetic hides their latency. #}
# macro fetch_queries_and_keys(declaration, first_quad)
    # for turn in range(0, teams.count * own_queries, teams.threads // 8)
    {{ declaration }} next_query{{ turn }} = queries[query_start(min(first_query + thread / 8u + {{ turn }}u, last_query), first_head) + {{ first_quad }} + thread % 8u];
    # endfor
    # for turn in range(0, PAGE, teams.threads // 4)
    {{ declaration }} next_key{{ turn }} = cache[keys + (thread / 4u + {{ turn }}u) * OCTETS + ({{ first_quad }}) / 2u + thread % 4u];
    # endfor
# endmacro

# macro fetch_values(declaration, first_slot)
    # for turn in range(0, 256, teams.threads)
    {{ declaration }} next_value{{ turn }} = cache[keys + VALUES + ({{ first_slot }}) * OCTETS + thread + {{ turn }}u];
    # endfor
# endmacro

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup_id: vec3u, place: Place) {
    let thread = place.index;
    let lane = thread % LANES;
    let team = thread / LANES;
    let chunk = workgroup_id.x;
    let kv_head = workgroup_id.y;
    let first_head = (FIRST_KV_HEAD + kv_head) * GROUP;

    // Queries are counted by row, then by head within the group.
    let first_query = workgroup_id.z * QUERIES;
    let last_query = min(first_query + QUERIES, step.count * GROUP) - 1u;
    if first_query > last_query { return; }
    let last_row = last_query / GROUP;
    let own_query = first_query + team * FOURS * 4u;

    # for f in fours
    var largest{{ f }} = vec4f(UNSEEN);
    var total{{ f }} = vec4f();
    # for q in range(4)
    {% for c in channels %}var sums{{ f }}_{{ q }}_{{ c }} = vec4f(); {% endfor +%}
    # endfor
    # endfor

    for (var row = first_query / GROUP; row <= last_row;) {
        let run = vec2u(row, end_of_run(row, last_row));
        let span = chunk_slots(first_visible(step.rows[row]), step.rows[run.y].start + step.rows[run.y].visible, chunk, PAGE);
        row = run.y + 1u;
        for (var page = span.x; page < span.y; page += PAGE) {
            let keys = key_index(kv_head, page);
            # for f in fours
            {% for p in positions %}var scores{{ f }}_{{ p }} = vec4f(); {% endfor +%}
            # endfor
            {{ fetch_queries_and_keys("var", "0u") }}
            for (var first_quad = 0u; first_quad < QUADS; first_quad += 8u) {
                workgroupBarrier();
                // The xor keeps both the writes and the reads of neighbouring threads in different banks.
                # for turn in range(0, teams.count * own_queries, teams.threads // 8)
                tile[thread % 8u * QUERIES + ((thread / 8u + {{ turn }}u) ^ (thread % 8u))] = next_query{{ turn }};
                # endfor
                # for turn in range(0, PAGE, teams.threads // 4)
                # for half in (0, 1)
                {
                    let quad = thread % 4u * 2u + {{ half }}u;
                    tile[8u * QUERIES + quad * PAGE + ((thread / 4u + {{ turn }}u) ^ quad)] = unpack_octet(next_key{{ turn }})[{{ half }}];
                }
                # endfor
                # endfor
                if first_quad + 8u < QUADS { {{ fetch_queries_and_keys("", "first_quad + 8u") }} }
                workgroupBarrier();

                # for quad in range(8)
                {
                    # for p in positions
                    let key{{ p }} = tile[8u * QUERIES + {{ quad }}u * PAGE + {{ p }}u * LANES + (lane ^ {{ quad }}u)];
                    # endfor
                    # for f in fours
                    # for q in range(4)
                    {
                        let query = tile[{{ quad }}u * QUERIES + ((team * FOURS * 4u + {{ f * 4 + q }}u) ^ {{ quad }}u)];
                        {% for p in positions %}scores{{ f }}_{{ p }}[{{ q }}] = add_quad_dot(scores{{ f }}_{{ p }}[{{ q }}], query, key{{ p }}); {% endfor +%}
                    }
                    # endfor
                    # endfor
                }
                # endfor
            }

            {{ fetch_values("var", "0u") }}
            # for f in fours
            {
                let rows = min(own_query + {{ f * 4 }}u + vec4u(0u, 1u, 2u, 3u), vec4u(last_query)) / GROUP;
                let in_run = (rows >= run.xxxx) & (rows <= run.yyyy);
                let firsts = vec4u({% for q in range(4) %}first_visible(step.rows[rows[{{ q }}]]), {% endfor %});
                let stops = vec4u({% for q in range(4) %}step.rows[rows[{{ q }}]].start + step.rows[rows[{{ q }}]].visible, {% endfor %});
                var most = largest{{ f }};
                # for p in positions
                let slot{{ p }} = vec4u(page + {{ p }}u * LANES + lane);
                scores{{ f }}_{{ p }} = select(vec4f(2.0 * UNSEEN), scores{{ f }}_{{ p }}, (slot{{ p }} >= firsts) & (slot{{ p }} < stops) & in_run);
                most = max(most, scores{{ f }}_{{ p }});
                # endfor
                values[{{ f }}u * THREADS + thread] = most;
            }
            # endfor
            workgroupBarrier();

            # for f in fours
            {
                var most = largest{{ f }};
                # for other in range(teams.lanes)
                most = max(most, values[{{ f }}u * THREADS + team * LANES + {{ other }}u]);
                # endfor
                let fade = exp(largest{{ f }} - most);
                largest{{ f }} = most;
                total{{ f }} *= fade;
                # for p in positions
                let weight{{ p }} = exp(scores{{ f }}_{{ p }} - most);
                total{{ f }} += weight{{ p }};
                tile[({{ p }}u * LANES + lane) * LINE + team * FOURS + {{ f }}u] = weight{{ p }};
                # endfor
                # for q in range(4)
                {% for c in channels %}sums{{ f }}_{{ q }}_{{ c }} *= fade[{{ q }}]; {% endfor +%}
                # endfor
            }
            # endfor

            for (var first = 0u; first < min(PAGE, span.y - page); first += VALUE_SLOTS) {
                workgroupBarrier();
                # for turn in range(0, 256, teams.threads)
                {% for half in (0, 1) %}values[(thread + {{ turn }}u) * 2u + {{ half }}u] = unpack_octet(next_value{{ turn }})[{{ half }}]; {% endfor +%}
                # endfor
                if first + VALUE_SLOTS < PAGE { {{ fetch_values("", "first + VALUE_SLOTS") }} }
                workgroupBarrier();

                # for slot in range(value_slots)
                {
                    {% for c in channels %}let value{{ c }} = values[{{ slot }}u * QUADS + {{ c }}u * LANES + lane]; {% endfor +%}
                    # for f in fours
                    let weight{{ f }} = tile[(first + {{ slot }}u) * LINE + team * FOURS + {{ f }}u];
                    # for q in range(4)
                    {% for c in channels %}sums{{ f }}_{{ q }}_{{ c }} += value{{ c }} * weight{{ f }}[{{ q }}]; {% endfor +%}
                    # endfor
                    # endfor
                }
                # endfor
            }
        }
    }

    // Each lane has summed the weights of its own positions only.
    workgroupBarrier();
    {% for f in fours %}values[{{ f }}u * THREADS + thread] = total{{ f }}; {% endfor +%}
    workgroupBarrier();
    # for f in fours
    total{{ f }} = vec4f(){% for other in range(teams.lanes) %} + values[{{ f }}u * THREADS + team * LANES + {{ other }}u]{% endfor %};
    # for q in range(4)
    if own_query + {{ f * 4 + q }}u <= last_query {
        let query = own_query + {{ f * 4 + q }}u;
        # for c in channels
        emit(query / GROUP, first_head + query % GROUP, chunk, {{ c }}u * LANES + lane, Partial(largest{{ f }}[{{ q }}], total{{ f }}[{{ q }}], sums{{ f }}_{{ q }}_{{ c }}));
        # endfor
    }
    # endfor
    # endfor
}
