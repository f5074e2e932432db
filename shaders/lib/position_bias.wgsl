# if heads.bias_buckets
// A learnt bias on four attention scores, by the query's head and the bucket of its distance from the key.
{{ reads("position_bias", "array<f32>") }}

fn position_biases(heads: vec4u, query_slots: vec4u, key_slots: vec4u) -> vec4f {
    let distances = max(query_slots, key_slots) - min(query_slots, key_slots);
    var buckets = vec4u(key_slots > query_slots) * {{ heads.bias_buckets | length }}u;
    # for least in heads.bias_buckets[1:]
    buckets += vec4u(distances >= vec4u({{ least }}u));
    # endfor
    let at = buckets * QUERY_HEADS + heads;
    return vec4f(position_bias[at.x], position_bias[at.y], position_bias[at.z], position_bias[at.w]);
}
# endif
