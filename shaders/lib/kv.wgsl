// The KV cache: [page, KV head, key or value, slot, octet], where an octet is eight channels, packed into a few words.
const PAGE = {{ PAGE }}u;
const VALUES = PAGE * OCTETS;  // the distance from a key to its value

fn key_index(kv_head: u32, slot: u32) -> u32 {
    return (step.pages[slot / PAGE].{{ "window" if heads.window else "full" }} * KV_HEADS + kv_head) * 2u * VALUES + slot % PAGE * OCTETS;
}

# if heads.kv_cache == "q8"
// A byte a channel. The bytes' lowest bits spell the octet's scale, so one thread writes it all, and one load reads it.
// `round_to_q8` in pyweb/nn/ops/attention.py describes the format.
alias PackedOctet = vec2u;

fn octet_scale(code: u32) -> f32 { return bitcast<f32>((code + {{ Q8_BIAS }}u) << 20u); }

fn pack_quad(fractions: vec4f, code: u32) -> u32 {
    let odd = vec4f((vec4u(code) >> vec4u(0u, 1u, 2u, 3u)) & vec4u(1u));
    let nearest = 2.0 * round((fractions * 127.0 - odd) / 2.0) + odd;
    return pack4x8snorm(clamp(nearest, -126.0 - odd, 126.0 + odd) / 127.0);
}

fn pack_octet(octet: Octet) -> PackedOctet {
    let sizes = max(abs(octet[0]), abs(octet[1]));
    let largest = min(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)), {{ LARGEST_F16 }});
    let code = max((bitcast<u32>(largest) + 0xFFFFFu) >> 20u, {{ Q8_BIAS }}u) - {{ Q8_BIAS }}u;
    return vec2u(pack_quad(octet[0] / octet_scale(code), code), pack_quad(octet[1] / octet_scale(code), code >> 4u));
}

fn unpack_octet(bits: PackedOctet) -> Octet {
    // The multiplication gathers the eight bytes' lowest bits in the top byte, which is the scale's code.
    let lowest = (bits.x & 0x01010101u) | ((bits.y & 0x01010101u) << 4u);
    return Octet(unpack4x8snorm(bits.x), unpack4x8snorm(bits.y)) * octet_scale((lowest * 0x01020408u) >> 24u);
}
# else
alias PackedOctet = vec4u;

fn pack_octet(octet: Octet) -> PackedOctet {
    const LARGEST = vec4f({{ LARGEST_F16 }});
    let low = clamp(octet[0], -LARGEST, LARGEST);
    let high = clamp(octet[1], -LARGEST, LARGEST);
    return vec4u(pack2x16float(low.xy), pack2x16float(low.zw), pack2x16float(high.xy), pack2x16float(high.zw));
}

fn unpack_octet(bits: PackedOctet) -> Octet {
    return Octet(
        vec4f(unpack2x16float(bits.x), unpack2x16float(bits.y)),
        vec4f(unpack2x16float(bits.z), unpack2x16float(bits.w)),
    );
}
# endif

fn add_dot(sum: f32, a: Octet, b: Octet) -> f32 {
    return sum{% for half in (0, 1) %}{% for k in "xyzw" %} + a[{{ half }}].{{ k }} * b[{{ half }}].{{ k }}{% endfor %}{% endfor %};
}
