// Normalizes and rotates a row's DASH index query or key. A team takes a vector, and a lane every LANES-th quad of it.
// Here a quad is two channels and their two RoPE partners. Keys and summaries are stored in that order too.
{{ reads("projected", "array<f32>") }}
{{ reads("vectors", "array<f32>") }}
{{ reads("rotations", "array<vec4f>") }}
{{ team.sum("team_sum", "vec4f", teams) }}

const QUADS = INDEX_WIDTH / 4u;
const OWN_QUADS = (QUADS + LANES - 1u) / LANES;
const QUERY = 0u;
const KEY = 1u;
const HEAD_CLS = 2u;

// The lane's i-th quad. Past the vector's end it is the last one again, and `counts` is 0.
fn own_quad(i: u32, thread: u32) -> u32 { return min(i * LANES + thread % LANES, QUADS - 1u); }
fn counts(i: u32, thread: u32) -> f32 { return f32(i * LANES + thread % LANES < QUADS); }

fn channels(quad: u32) -> vec4u { return quad * 2u + vec4u(0u, 1u, INDEX_WIDTH / 2u, INDEX_WIDTH / 2u + 1u); }

fn vector_quad(vector: u32, quad: u32) -> vec4f {
    let at = vector * INDEX_WIDTH + channels(quad);
    return vec4f(vectors[at.x], vectors[at.y], vectors[at.z], vectors[at.w]);
}

fn bounded(x: vec4f) -> vec4f { return clamp(x, vec4f(-{{ DASH_LARGEST }}.0), vec4f({{ DASH_LARGEST }}.0)); }

// The lane's quads of a row's index query or key. Every thread of the workgroup must make this call.
fn index_vector(row: u32, kind: u32, thread: u32) -> array<vec4f, OWN_QUADS> {
    var quads: array<vec4f, OWN_QUADS>;
    var squares = 0.0;
    for (var i = 0u; i < OWN_QUADS; i++) {
        let quad = own_quad(i, thread);
        let at = (row + 1u) * {{ columns }}u - (2u - kind) * INDEX_WIDTH + channels(quad);
        let plain = vec4f(projected[at.x], projected[at.y], projected[at.z], projected[at.w]) * counts(i, thread);
        squares += dot(plain, plain);
        let weighted = plain * (1.0 + vector_quad(kind, quad));
        let turns = rotations[step.rows[row].position * QUADS + quad];
        quads[i] = weighted * turns.xzxz + weighted.zwxy * vec4f(-turns.yw, turns.yw);
    }
    let factor = inverseSqrt(team_sum(vec4f(squares), thread).x / f32(INDEX_WIDTH) + {{ dash.eps }});
    for (var i = 0u; i < OWN_QUADS; i++) { quads[i] = bounded(quads[i] * factor); }
    return quads;
}
