// Stores keys and values for cross-attention, which has no norm or rotation. A thread takes one octet.
# include "lib/heads.wgsl"
# include "lib/kv.wgsl"
{{ reads("kv", "array<f32>") }}
{{ writes("cache", "array<PackedOctet>") }}

fn channel(first: u32, index: u32) -> f32 { return select(0.0, kv[first + min(index, WIDTH - 1u)], index < WIDTH); }

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    let octet = id.x % OCTETS;
    let kv_head = id.x / OCTETS % KV_HEADS;
    let kind = id.x / OCTETS / KV_HEADS;  // 0 for a key, and 1 for a value
    if kind > 1u || id.y >= step.count { return; }
    let first = ((id.y * 2u + kind) * {{ heads.kv }}u + FIRST_KV_HEAD + kv_head) * WIDTH;
    let key = key_index(kv_head, step.rows[id.y].start + step.rows[id.y].position);
    cache[key + kind * VALUES + octet] = pack_octet(Octet({% for k in range(8) %}channel(first, octet * 8u + {{ k }}u), {% endfor %}));
}
