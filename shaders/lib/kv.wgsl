// The KV cache: [page, KV head, key or value, slot, octet], where an octet is eight f16 channels in one vec4u.
const PAGE = {{ PAGE }}u;
const VALUES = PAGE * OCTETS;  // the distance from a key to its value

fn key_index(kv_head: u32, slot: u32) -> u32 {
    return (step.pages[slot / PAGE].{{ "window" if heads.window else "full" }} * KV_HEADS + kv_head) * 2u * VALUES + slot % PAGE * OCTETS;
}

fn pack_octet(octet: Octet) -> vec4u {
    const LARGEST = vec4f({{ LARGEST_F16 }});
    let low = clamp(octet[0], -LARGEST, LARGEST);
    let high = clamp(octet[1], -LARGEST, LARGEST);
    return vec4u(pack2x16float(low.xy), pack2x16float(low.zw), pack2x16float(high.xy), pack2x16float(high.zw));
}

fn unpack_octet(bits: vec4u) -> Octet {
    return Octet(
        vec4f(unpack2x16float(bits.x), unpack2x16float(bits.y)),
        vec4f(unpack2x16float(bits.z), unpack2x16float(bits.w)),
    );
}

fn add_dot(sum: f32, a: Octet, b: Octet) -> f32 {
    return sum{% for half in (0, 1) %}{% for k in "xyzw" %} + a[{{ half }}].{{ k }} * b[{{ half }}].{{ k }}{% endfor %}{% endfor %};
}
