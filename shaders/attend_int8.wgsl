// A prompt chunk's attention to the positions before its `near` ones, with both products in 8-bit integers, as in
// SageAttention. The results are partial ones, from chunk 1 on. A team takes eight queries. Its lanes split a page's
// positions to score them, and then each sums one octet of channels.
// Queries and positions are both handled four at a time, and such a group is called a `four`.
# import "lib/teams.wgsl" as team
{{ team.declare(teams, gpu) }}
# include "lib/heads.wgsl"
# include "lib/kv.wgsl"
# include "lib/online_softmax.wgsl"
# include "lib/runs.wgsl"
# include "lib/smoothing.wgsl"
{{ reads("queries", "array<Octet>") }}
{{ reads("cache", "array<PackedOctet>") }}
{{ team.maximum("team_max", "vec4f", teams) }}
{{ team.sum("team_sum", "vec4f", teams) }}
{# A page has as many fours of positions as there are teams, and a lane scores one four in each turn. #}
# set turns = range(teams.count // teams.lanes)

const QUERIES = TEAMS * 8u;
const LINE = TEAMS + 1u;  // the spare place keeps lines in different banks

// A word is four bytes: four channels of one query or key, or four positions of one channel or query.
var<workgroup> query_words: array<vec4u, 4u * OCTETS * LINE>;  // [the team's four, half of an octet, octet, team]
var<workgroup> key_words: array<vec4u, 2u * OCTETS * LINE>;  // [half of an octet, octet, four of positions]
var<workgroup> value_words: array<vec4u, 2u * TEAMS * OCTETS>;  // [half of an octet, four of positions, octet]
var<workgroup> weight_words: array<vec4u, 2u * TEAMS * LINE>;  // [the team's four, four of positions, team]
var<workgroup> key_scales: array<vec4f, TEAMS>;
var<workgroup> value_scales: array<vec4f, TEAMS>;

// A lane's octet of four heads, which were divided by their `scales`. A column is one head's half of the octet.
struct Four { low: mat4x4f, high: mat4x4f, scales: vec4f }

fn largest_of(octet: Octet) -> f32 {
    let sizes = max(abs(octet[0]), abs(octet[1]));
    return max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
}

// Brings each of four heads between -127 and 127. Each lane of the team has one octet of them.
fn scaled(a: Octet, b: Octet, c: Octet, d: Octet) -> Four {
    let largest = team_max(vec4f(largest_of(a), largest_of(b), largest_of(c), largest_of(d)));
    let scales = max(largest, vec4f(TINY)) / 127.0;
    let by = 1.0 / scales;
    return Four(
        mat4x4f(a[0] * by.x, b[0] * by.y, c[0] * by.z, d[0] * by.w),
        mat4x4f(a[1] * by.x, b[1] * by.y, c[1] * by.z, d[1] * by.w),
        scales,
    );
}

// Rounds each column to a word. Adding 1.5 * 2 ** 23 leaves the nearest integer in a float's lowest bits, which is
// faster than a conversion.
fn words(columns: mat4x4f) -> vec4u {
    let rows = transpose(columns);
    # for i in range(4)
    let byte{{ i }} = (bitcast<vec4u>(rows[{{ i }}] + 0x1.8p23f) & vec4u(255u)) << vec4u({{ 8 * i }}u);
    # endfor
    return byte0 | byte1 | byte2 | byte3;
}

fn dots(a: u32, b: vec4u) -> vec4i { return vec4i({% for k in "xyzw" %}dot4I8Packed(a, b.{{ k }}), {% endfor %}); }

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup_id: vec3u, place: Place) {
    let thread = {{ team.thread(teams) }};
    let lane = thread % LANES;
    let team = thread / LANES;
    let chunk = workgroup_id.x;
    let kv_head = workgroup_id.y;
    let first_head = (FIRST_KV_HEAD + kv_head) * GROUP;

    // Queries are counted by row, then by head within the group.
    let first_query = workgroup_id.z * QUERIES;
    let last_query = min(first_query + QUERIES, step.count * GROUP) - 1u;
    if first_query > last_query { return; }

    for (var row = first_query / GROUP; row <= last_query / GROUP;) {
        let end = end_of_run(row, last_query / GROUP);
        let run = vec2u(max(row * GROUP, first_query), min((end + 1u) * GROUP, last_query + 1u));
        // `first_visible` is a row's first near position, so its distant ones stop there.
        let distant = vec2u(step.rows[row].start, first_visible(step.rows[end]));
        let span = chunk_slots(distant.x, distant.y, chunk, PAGE);
        let smoothing = smoothing_for(kv_head, thread, distant, run);
        row = end + 1u;

        // A vec4f here has one component for each of four queries. Those outside the run repeat one that is in it.
        workgroupBarrier();
        # for f in (0, 1)
        let wanted{{ f }} = first_query + team * 8u + {{ f * 4 }}u + vec4u(0u, 1u, 2u, 3u);
        let own{{ f }} = clamp(wanted{{ f }}, run.xxxx, run.yyyy - 1u);
        # for q in range(4)
        let query{{ f }}_{{ q }} = query_octet(kv_head, own{{ f }}[{{ q }}], lane);
        # endfor
        let shifts{{ f }} = team_sum(vec4f({% for q in range(4) %}add_dot(0.0, query{{ f }}_{{ q }}, smoothing.mean), {% endfor %}), thread);
        let queries{{ f }} = scaled({% for q in range(4) %}smooth_query(query{{ f }}_{{ q }}, smoothing), {% endfor %});
        query_words[({{ f * 2 }}u * OCTETS + lane) * LINE + team] = words(queries{{ f }}.low);
        query_words[({{ f * 2 + 1 }}u * OCTETS + lane) * LINE + team] = words(queries{{ f }}.high);
        let firsts{{ f }} = vec4u({% for q in range(4) %}step.rows[own{{ f }}[{{ q }}] / GROUP].start, {% endfor %});
        let stops{{ f }} = vec4u({% for q in range(4) %}first_visible(step.rows[own{{ f }}[{{ q }}] / GROUP]), {% endfor %});

        // A sequence's first position often takes most of the attention, so the first chunk begins with it, unrounded.
        let has_sink{{ f }} = (firsts{{ f }} < stops{{ f }}) & vec4(chunk == 0u);
        var sink_terms{{ f }}: vec4f;
        # for q in range(4)
        let sink{{ f }}_{{ q }} = key_index(kv_head, firsts{{ f }}[{{ q }}]) + lane;
        sink_terms{{ f }}[{{ q }}] = add_dot(0.0, query{{ f }}_{{ q }}, unpack_octet(cache[sink{{ f }}_{{ q }}]) - smoothing.mean);
        var sums{{ f }}_{{ q }} = unpack_octet(cache[sink{{ f }}_{{ q }} + VALUES]) * f32(has_sink{{ f }}[{{ q }}]);
        # endfor
        var largest{{ f }} = select(vec4f(UNSEEN), team_sum(sink_terms{{ f }}, thread), has_sink{{ f }});
        var total{{ f }} = vec4f(has_sink{{ f }}) / f32(LANES);  // The lanes' totals are added up at the end.
        # endfor

        for (var page = span.x; page < span.y; page += PAGE) {
            // Each team rounds four positions. The values wait at the barrier for the last page's to be summed.
            let at = key_index(kv_head, page) + team * 4u * OCTETS + lane;
            let keys = scaled({% for p in range(4) %}smooth_key(unpack_octet(cache[at + {{ p }}u * OCTETS]), smoothing), {% endfor %});
            let values = scaled({% for p in range(4) %}unpack_octet(cache[at + VALUES + {{ p }}u * OCTETS]), {% endfor %});
            key_words[lane * LINE + team] = words(keys.low);
            key_words[(OCTETS + lane) * LINE + team] = words(keys.high);
            if lane == 0u {
                key_scales[team] = keys.scales;
                value_scales[team] = values.scales;
            }
            let low_values = words(transpose(values.low));
            let high_values = words(transpose(values.high));
            workgroupBarrier();
            value_words[team * OCTETS + lane] = low_values;
            value_words[(TEAMS + team) * OCTETS + lane] = high_values;

            # for f in (0, 1)
            {% for t in turns %}{% for p in range(4) %}var dots{{ f }}_{{ t }}_{{ p }} = vec4i(); {% endfor %}{% endfor +%}
            # endfor
            for (var first = 0u; first < QUADS; first += 4u) {
                # for quad in range(4)
                {
                    # for t in turns
                    let keys{{ t }} = key_words[(first + {{ quad }}u) * LINE + {{ t }}u * LANES + lane];
                    # endfor
                    # for f in (0, 1)
                    let query{{ f }} = query_words[({{ f }}u * QUADS + first + {{ quad }}u) * LINE + team];
                    # for t in turns
                    {% for p in range(4) %}dots{{ f }}_{{ t }}_{{ p }} += dots(keys{{ t }}[{{ p }}], query{{ f }}); {% endfor +%}
                    # endfor
                    # endfor
                }
                # endfor
            }

            // Adding the logarithm of a value's scale to its score moves that scale into its weight. A query's weights in
            // this page are then scaled so that the largest is 127, and `unit` is the weight that a 1 stands for.
            # for f in (0, 1)
            var most{{ f }} = vec4f(UNSEEN);
            # for t in turns
            var scores{{ f }}_{{ t }}: mat4x4f;
            # for p in range(4)
            {
                let four = {{ t }}u * LANES + lane;
                let slot = vec4u(page + four * 4u + {{ p }}u);
                let score = vec4f(dots{{ f }}_{{ t }}_{{ p }}) * queries{{ f }}.scales * key_scales[four][{{ p }}] + log(value_scales[four][{{ p }}]);
                scores{{ f }}_{{ t }}[{{ p }}] = select(vec4f(2.0 * UNSEEN), score, (slot > firsts{{ f }}) & (slot < stops{{ f }}));
                most{{ f }} = max(most{{ f }}, scores{{ f }}_{{ t }}[{{ p }}]);
            }
            # endfor
            # endfor
            most{{ f }} = team_max(most{{ f }});
            let fade{{ f }} = exp(largest{{ f }} - max(largest{{ f }}, most{{ f }}));
            largest{{ f }} = max(largest{{ f }}, most{{ f }});
            let unit{{ f }} = exp(most{{ f }} - largest{{ f }}) / 127.0;
            total{{ f }} *= fade{{ f }};
            # for t in turns
            {
                let four = {{ t }}u * LANES + lane;
                let weights = mat4x4f({% for p in range(4) %}exp(scores{{ f }}_{{ t }}[{{ p }}] - most{{ f }}) * 127.0, {% endfor %});
                total{{ f }} += weights * (1.0 / value_scales[four]) * unit{{ f }};
                weight_words[({{ f }}u * TEAMS + four) * LINE + team] = words(transpose(weights));
            }
            # endfor
            {% for q in range(4) %}var low{{ f }}_{{ q }} = vec4i(); var high{{ f }}_{{ q }} = vec4i(); {% endfor +%}
            # endfor
            workgroupBarrier();

            for (var first = 0u; first < TEAMS; first += 4u) {
                # for four in range(4)
                {
                    let low = value_words[(first + {{ four }}u) * OCTETS + lane];
                    let high = value_words[(TEAMS + first + {{ four }}u) * OCTETS + lane];
                    # for f in (0, 1)
                    let weights{{ f }} = weight_words[({{ f }}u * TEAMS + first + {{ four }}u) * LINE + team];
                    # for q in range(4)
                    low{{ f }}_{{ q }} += dots(weights{{ f }}[{{ q }}], low);
                    high{{ f }}_{{ q }} += dots(weights{{ f }}[{{ q }}], high);
                    # endfor
                    # endfor
                }
                # endfor
            }
            # for f in (0, 1)
            # for q in range(4)
            sums{{ f }}_{{ q }} = sums{{ f }}_{{ q }} * fade{{ f }}[{{ q }}] + Octet(vec4f(low{{ f }}_{{ q }}), vec4f(high{{ f }}_{{ q }})) * unit{{ f }}[{{ q }}];
            # endfor
            # endfor
        }

        # for f in (0, 1)
        total{{ f }} = team_sum(total{{ f }}, thread);
        # for q in range(4)
        if own{{ f }}[{{ q }}] == wanted{{ f }}[{{ q }}] {
            let query = own{{ f }}[{{ q }}];
            # for half in (0, 1)
            emit(query / GROUP, first_head + query % GROUP, chunk + 1u, lane * 2u + {{ half }}u,
                 Partial(largest{{ f }}[{{ q }}] + shifts{{ f }}[{{ q }}], total{{ f }}[{{ q }}], sums{{ f }}_{{ q }}[{{ half }}]));
            # endfor
        }
        # endfor
        # endfor
    }
}
