// The gated delta rule. Each value channel has its own row of the memory, which a team holds in registers while it
// walks one sequence's tokens: decay the row, correct what it recalls for the key, then read it with the query.
# import "lib/teams.wgsl" as team
{{ team.declare(teams, gpu) }}
# include "lib/step.wgsl"
# include "lib/activations.wgsl"
{{ reads("projected", "array<f32>") }}
{{ reads("mixed", "array<vec4f>") }}
{{ reads("decay", "array<f32>") }}
{{ writes("state", "array<vec4f>") }}
{{ writes("out", "array<f32>") }}
{{ team.sum("team_sums", "vec4f", teams) }}
{{ team.sum("team_sum", "f32", teams) }}
# set own = range(0, heads.key_width // 4, teams.lanes)

const KEY_HEADS = {{ heads.keys }}u;
const VALUE_HEADS = {{ heads.values }}u;
const KEY_QUADS = {{ heads.key_width // 4 }}u;
const VALUE_WIDTH = {{ heads.value_width }}u;

fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    // 1 + small would lose the digits of a tiny number, which a slowly decaying head depends on, so a series is used.
    return max(x, 0.0) + select(log(1.0 + small), small * (1.0 - small * (0.5 - small / 3.0)), small < 0.01);
}

fn key_quad(first: u32, quad: u32) -> vec4f {
    return select(vec4f(), mixed[first + min(quad, KEY_QUADS - 1u)], quad < KEY_QUADS);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, place: Place) {
    let thread = {{ team.thread(teams) }};
    let lane = thread % LANES;
    let head = workgroup.y;
    if workgroup.z >= step.sequences { return; }
    let first_row = step.firsts[workgroup.z];
    let owns_channel = workgroup.x * TEAMS + thread / LANES < VALUE_WIDTH;
    let channel = head * VALUE_WIDTH + min(workgroup.x * TEAMS + thread / LANES, VALUE_WIDTH - 1u);
    let stored = step.pages[step.rows[first_row].start / {{ PAGE }}u].state * {{ heads.state // 4 }}u + channel * KEY_QUADS + lane;
    # for i in own
    var memory{{ i }} = vec4f();
    if owns_channel && lane + {{ i }}u < KEY_QUADS && step.rows[first_row].position > 0u {
        memory{{ i }} = state[stored + {{ i }}u];
    }
    # endfor

    for (var row = first_row; row < step.firsts[workgroup.z + 1u]; row++) {
        let first = row * {{ heads.channels // 4 }}u;
        let query = first + {{ "head % KEY_HEADS" if heads.tiled else "head / (VALUE_HEADS / KEY_HEADS)" }} * KEY_QUADS;
        let value = mixed[first + 2u * KEY_HEADS * KEY_QUADS + channel / 4u][channel % 4u];
        let controls = (row + 1u) * {{ heads.projected }}u - 2u * VALUE_HEADS + head;
        let beta = sigmoid(projected[controls]);
        let kept = exp(-exp(decay[head]) * softplus(projected[controls + VALUE_HEADS] + decay[VALUE_HEADS + head]));

        var terms = vec4f();
        # for i in own
        let query{{ i }} = key_quad(query, lane + {{ i }}u);
        let key{{ i }} = key_quad(query + KEY_HEADS * KEY_QUADS, lane + {{ i }}u);
        terms += vec4f(dot(query{{ i }}, query{{ i }}), dot(key{{ i }}, key{{ i }}), dot(memory{{ i }}, key{{ i }}), 0.0);
        # endfor
        let sums = team_sums(terms, thread);
        let to_unit = inverseSqrt(sums.xy + {{ L2_EPS }});
        let correction = (value - kept * sums.z * to_unit.y) * beta * to_unit.y;

        var recalled = 0.0;
        # for i in own
        memory{{ i }} = memory{{ i }} * kept + key{{ i }} * correction;
        recalled += dot(memory{{ i }}, query{{ i }});
        # endfor
        let result = team_sum(recalled, thread) * to_unit.x * {{ heads.key_width ** -0.5 }};
        if owns_channel && lane == 0u { out[row * VALUE_HEADS * VALUE_WIDTH + channel] = result; }
    }

    # for i in own
    if owns_channel && lane + {{ i }}u < KEY_QUADS { state[stored + {{ i }}u] = memory{{ i }}; }
    # endfor
}
