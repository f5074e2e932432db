// The attention prologue: QK norm and RoPE for one head. A team takes a head, and a lane every LANES-th octet.
{{ reads("qkv", "array<f32>") }}
{{ reads("rotations", "array<vec2f>") if heads.rotated }}
{{ reads("norm_weight", "array<f32>") if heads.norm }}
{{ team.sum("team_sum", "vec4f", teams) }}

const OWN_OCTETS = (OCTETS + LANES - 1u) / LANES;
const PAIRS = {{ heads.rotated // 2 }}u;
const QUERY = 0u;
const KEY = 1u;
const VALUE = 2u;

struct Head { kind: u32, first: u32, position: u32, row: u32 }

// Locates a row's `index`th query, key or value head in `qkv`.
fn head_of(row: u32, kind: u32, index: u32) -> Head {
    const KEYS_TO_VALUES = {{ heads.kv if heads.kv_projections == 2 else 0 }}u;
    let kv_column = QUERY_HEADS * QUERY_STRIDE + ((max(kind, KEY) - KEY) * KEYS_TO_VALUES + index) * WIDTH;
    return Head(kind, row * PROJECTED + select(kv_column, index * QUERY_STRIDE, kind == QUERY), step.rows[row].position, row);
}

// The position by which a pair of channels is rotated.
fn rope_position(head: Head, pair: u32) -> u32 {
    # if heads.rope_axes
    const AXES = array({{ heads.rope_axes | join("u, ") }}u);
    let cell = step.rows[head.row].cell;
    return head.position - step.rows[head.row].lag + vec3u(0u, cell >> 16u, cell & 0xFFFFu)[AXES[pair]];
    # else
    return head.position;
    # endif
}

fn channel_weight(head: Head, channel: u32) -> f32 {
    # if heads.norm
    return select(norm_weight[min(head.kind, KEY) * WIDTH + channel] + {{ heads.norm.offset }}, 1.0, head.kind == VALUE);
    # else
    return 1.0;
    # endif
}

// Returns a channel, weighted and rotated, and its term of the norm's sum of squares. The norm's division comes
// later, which is allowed because dividing commutes with rotating.
fn prepare_channel(head: Head, padded_channel: u32) -> vec2f {
    let channel = min(padded_channel, WIDTH - 1u);
    let plain = qkv[head.first + channel];
    var partner = channel;
    var turn = vec2f(1.0, 0.0);
    # if heads.rotated
    let turns = head.kind != VALUE && channel < 2u * PAIRS;
    partner = select(channel, (channel + PAIRS) % (2u * PAIRS), turns);
    let angle = rotations[rope_position(head, channel % PAIRS) * PAIRS + channel % PAIRS];
    turn = select(turn, vec2f(angle.x, select(angle.y, -angle.y, channel < PAIRS)), turns);
    # endif
    let pair = vec2f(plain, qkv[head.first + partner]);
    # if heads.norm and heads.norm.after_rotation
    let term = dot(pair, turn);
    let value = term * channel_weight(head, channel);
    # else
    let term = plain;
    let value = dot(pair * vec2f(channel_weight(head, channel), channel_weight(head, partner)), turn);
    # endif
    return select(vec2f(), vec2f(value, term * term), padded_channel < WIDTH);
}

// The lane's octets of the head; a query is also scaled for its scores. Every thread of the workgroup must call this,
// even if its team has no head that is `wanted`.
fn prepare_head(head: Head, wanted: bool, thread: u32) -> array<Octet, OWN_OCTETS> {
    var octets = array<Octet, OWN_OCTETS>();
    var squares = 0.0;
    for (var i = 0u; wanted && i < OWN_OCTETS; i++) {
        let first = (i * LANES + thread % LANES) * 8u;
        # for k in range(8)
        let channel{{ k }} = prepare_channel(head, first + {{ k }}u);
        squares += channel{{ k }}.y;
        # endfor
        octets[i] = Octet({% for k in range(8) %}channel{{ k }}.x, {% endfor %});
    }
    var scale = {{ heads.scale }};
    # if heads.temperature
    scale *= 1.0 + {{ heads.temperature[0] }} * log(f32(1u + head.position / {{ heads.temperature[1] }}u));
    # endif
    var factor = select(1.0, scale, head.kind == QUERY);
    # if heads.norm
    let mean = team_sum(vec4f(squares), thread).x / f32(WIDTH);
    factor *= select(inverseSqrt(mean + {{ heads.norm.eps }}), 1.0, {{ "false" if heads.norm.values else "head.kind == VALUE" }});
    # endif
    for (var i = 0u; i < OWN_OCTETS; i++) { octets[i] *= factor; }
    return octets;
}
