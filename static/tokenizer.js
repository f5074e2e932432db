// Binds @huggingface/tokenizers, and mends the places where it departs from the native library.

/**
 * @param {{Tokenizer: any}} library
 * @param {Uint8Array} bytes a tokenizer.json
 */
export function openTokenizer(library, bytes) {
  const definition = JSON.parse(new TextDecoder().decode(bytes));
  const tokenizer = new library.Tokenizer(definition, { clean_up_tokenization_spaces: false });
  if (tokenizer.pre_tokenizer) useUnicodeClasses(tokenizer.pre_tokenizer, library);
  if (tokenizer.pre_tokenizer && hasNoStandIn(definition.model)) dropUnknownCharacters(tokenizer);

  return {
    size: tokenizer.model.vocab.length,
    encode: (text, addSpecial) => tokenizer.encode(text, { add_special_tokens: addSpecial }).ids,
    decode(ids, skipSpecial) {
      const known = ids.filter((id) => tokenizer.id_to_token(id) !== undefined);
      return known.length ? tokenizer.decode(known, { skip_special_tokens: skipSpecial }) : "";
    },
    tokenId: (token) => tokenizer.token_to_id(token),
  };
}

/** In JavaScript `\d` is ASCII alone, and `\s` has U+FEFF but lacks U+0085. */
function useUnicodeClasses(step, library) {
  if (step instanceof library.SequencePreTokenizer) {
    for (const inner of step.tokenizers) useUnicodeClasses(inner, library);
  } else if (step instanceof library.DigitsPreTokenizer || step instanceof library.ByteLevelPreTokenizer) {
    const source = step.pattern.source
      .replaceAll("\\d", "\\p{N}")
      .replaceAll("\\s", "\\p{White_Space}")
      .replaceAll("\\S", "\\P{White_Space}");
    step.pattern = new RegExp(source, step.pattern.flags);
  }
}

function hasNoStandIn(model) {
  return model.type === "BPE" && !model.unk_token && !model.byte_fallback;
}

/** The native BPE drops a character that it has no token for, and then merges across the gap. */
function dropUnknownCharacters(tokenizer) {
  const split = tokenizer.pre_tokenizer;
  const isKnown = (character) => tokenizer.token_to_id(character) !== undefined;
  tokenizer.pre_tokenizer = (text, options) =>
    split(text, options)
      .map((word) => [...word].filter(isKnown).join(""))
      .filter((word) => word !== "");
}
