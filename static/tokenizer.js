// Wraps @huggingface/tokenizers, and patches it where it differs from the native `tokenizers` library.
// The two use different versions of Unicode, so they may still differ on the newest characters.

// The native BERT normalizer uses Unicode 8. These ranges cover the accents and controls added since, and no older one.
const AFTER_UNICODE_8 =
  "\u07fd\u0890-\u08e2\u09fe\u0afa-\u0aff\u0b55\u0c04-\u0c3c\u0d00\u0d3b\u0d3c\u0d81\u0eba\u0ece\u180f-\u1886" +
  "\u1abf-\u1aeb\u1df6-\u1dfb\ua82c\ua8c5\ua8ff\ua9bd\u{10d24}-\u{10f85}\u{11070}-\u{11074}\u{110c2}-\u{110cd}" +
  "\u{111c9}\u{111cf}\u{1123e}-\u{11241}\u{1133b}\u{113bb}-\u{1145e}\u{1182f}-\u{1612f}\u{16f4f}\u{16fe4}" +
  "\u{1cf00}-\u{1cf46}\u{1e000}-\u{1e6f5}\u{1e944}-\u{1e94a}";
// U+1734 and U+1171E were nonspacing marks in Unicode 8.
const BERT_ACCENTS = new RegExp(`(?![${AFTER_UNICODE_8}])[\\p{Mn}\u1734\u{1171e}]`, "gu");
const BERT_CONTROLS = new RegExp(`(?![${AFTER_UNICODE_8}\t\n\r])[\\p{Cc}\\p{Cf}\\p{Co}\ufffd]`, "gu");
const BERT_PUNCTUATION = /[\p{P}!-/:-@[-`{-~]/gu;
const BERT_IDEOGRAPHS =
  /[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\u{20000}-\u{2a6df}\u{2a700}-\u{2b81f}\u{2b920}-\u{2ceaf}\u{2f800}-\u{2fa1f}]/gu;

// JavaScript's `\s` and `trim` have U+FEFF but lack U+0085.
const SPACES = /\p{White_Space}/gu;
const WORD = /[\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}]/u;

/**
 * @param {{Tokenizer: any}} library
 * @param {Uint8Array} bytes a tokenizer.json
 */
export function openTokenizer(library, bytes) {
  const definition = JSON.parse(new TextDecoder().decode(bytes));
  const tokenizer = new library.Tokenizer(definition, { clean_up_tokenization_spaces: false });
  for (const step of steps(tokenizer.normalizer)) {
    if (step instanceof library.BertNormalizer) step.normalize = (text) => normalizeForBert(text, step.config);
    if (step.charsmap) step.normalize = precompiledNormalizer(step.charsmap);
  }
  const settings = steps(definition.pre_tokenizer);
  steps(tokenizer.pre_tokenizer).forEach((step, index) => patchPreTokenizer(step, settings[index], library));
  for (const step of steps(tokenizer.decoder)) patchDecoder(step, library);
  if (lacksUnknownToken(definition.model)) dropUnknownCharacters(tokenizer.model);
  tokenizer.encode_text = function (text) {
    return text === null ? null : tokenize(this, text);
  };

  // An added token that is looked for in normalized text also decodes to its normalized form.
  const spellings = new Map([...tokenizer.added_tokens_map].map(([spelling, token]) => [token.id, spelling]));
  const special = new Set(tokenizer.all_special_ids);
  const encode = (text, addSpecial) => tokenizer.encode(text, { add_special_tokens: addSpecial }).ids;
  return {
    size: tokenizer.model.vocab.length,
    addedTokens: JSON.stringify(tokenizer.added_tokens.map(({ id, content }) => [id, content, special.has(id)])),
    decoder: JSON.stringify(definition.decoder ?? null),
    encode,
    // Lists cross to and from Python fastest as JSON.
    encodeBatch: (texts, addSpecial) => JSON.stringify(JSON.parse(texts).map((text) => encode(text, addSpecial))),
    encodePair(first, second) {
      const { ids, token_type_ids } = tokenizer.encode(first, { text_pair: second, return_token_type_ids: true });
      // With no template, the native library still gives the second text the type 1.
      const boundary = tokenizer.encode(first).ids.length;
      return [ids, token_type_ids ?? ids.map((_, index) => Number(index >= boundary))];
    },
    escapingEncoder(tokens, mark) {
      const variant = escapingVariant(tokenizer, new Set(tokens), mark, spellings);
      return (text) => variant.encode(text, { add_special_tokens: false }).ids;
    },
    decode(ids, skipSpecial) {
      const tokens = ids
        .filter((id) => tokenizer.id_to_token(id) !== undefined && !(skipSpecial && special.has(id)))
        .map((id) => spellings.get(id) ?? tokenizer.id_to_token(id));
      return tokenizer.decoder ? tokenizer.decoder(tokens) : tokens.join(" ");
    },
    tokenId: (token) => tokenizer.token_to_id(token),
    vocabulary() {
      const tokens = Array.from(tokenizer.model.vocab, (token, id) => spellings.get(id) ?? token ?? "");
      return { ...flatten(tokens), special: Uint32Array.from(special) };
    },
  };
}

/** A view of the tokenizer that looks for the `escapable` added tokens before normalizing, and then drops `mark`. */
function escapingVariant(tokenizer, escapable, mark, spellings) {
  const Splitter = tokenizer.splitter_unnormalized.constructor;
  const isEarly = (token) => escapable.has(token.content) || !token.normalized;
  const early = tokenizer.added_tokens.filter(isEarly).map((token) => token.content);
  const late = tokenizer.added_tokens.filter((token) => !isEarly(token)).map((token) => spellings.get(token.id));
  return Object.assign(Object.create(tokenizer), {
    splitter_unnormalized: new Splitter(early),
    splitter_normalized: new Splitter(late),
    normalizer(marked) {
      const text = marked.replaceAll(mark, "");
      return text && (tokenizer.normalizer?.(text) ?? text);
    },
    normalized_tokens_map: new Map(late.map((text) => [text, tokenizer.added_tokens_map.get(text)])),
  });
}

/** Concatenates texts as UTF-8, with their offsets. Two arrays cross into Python far faster than a list does. */
function flatten(texts) {
  const encoder = new TextEncoder();
  const text = new Uint8Array(3 * texts.reduce((sum, each) => sum + each.length, 0));
  const offsets = new Uint32Array(texts.length + 1);
  texts.forEach((each, index) => {
    offsets[index + 1] = offsets[index] + encoder.encodeInto(each, text.subarray(offsets[index])).written;
  });
  return { text: text.subarray(0, offsets.at(-1)), offsets };
}

/** The steps of a normalizer, pre-tokenizer or decoder (or of its JSON definition), with sequences flattened. */
function steps(stage) {
  if (!stage) return [];
  return (stage.normalizers ?? stage.pretokenizers ?? stage.tokenizers ?? stage.decoders)?.flatMap(steps) ?? [stage];
}

/** Splits at added tokens, before normalizing and again after it. The model tokenizes the text between them. */
function tokenize(tokenizer, text) {
  const around = (splitter, addedTokens, whole, tokenizeRest) => {
    const parts = splitAtAddedTokens(splitter.split(whole), addedTokens);
    return parts.flatMap((part, index) => (part.token ? [part.text] : part.text ? tokenizeRest(part.text, index) : []));
  };
  const { added_tokens_map: all, normalized_tokens_map: normalized = all } = tokenizer;
  return around(tokenizer.splitter_unnormalized, all, text, (section, outer) =>
    around(tokenizer.splitter_normalized, normalized, tokenizer.normalizer?.(section) ?? section, (rest, inner) =>
      tokenizer.model(tokenizer.pre_tokenizer?.(rest, { section_index: outer + inner }) ?? [rest]),
    ),
  );
}

/** Applies added tokens' flags: `single_word` may turn one back into text, and `lstrip` and `rstrip` eat spaces. */
function splitAtAddedTokens(sections, addedTokens) {
  const parts = [];
  for (const [index, text] of sections.entries()) {
    let token = addedTokens.get(text);
    if (token?.single_word) {
      const before = [...(sections[index - 1] ?? " ")].at(-1);
      const [after] = sections[index + 1] ?? " ";
      if (WORD.test(before + after)) token = undefined;
    }
    if (token || parts.length === 0 || parts.at(-1).token) parts.push({ text, token });
    else parts.at(-1).text += text;
  }
  for (const [index, part] of parts.entries()) {
    if (part.token) continue;
    if (parts[index - 1]?.token.rstrip) part.text = part.text.replace(/^\p{White_Space}+/u, "");
    if (parts[index + 1]?.token.lstrip) part.text = part.text.replace(/(?<!\p{White_Space})\p{White_Space}+$/u, "");
  }
  return parts;
}

function normalizeForBert(text, { clean_text, handle_chinese_chars, strip_accents, lowercase }) {
  if (clean_text) text = text.replace(BERT_CONTROLS, "").replace(SPACES, " ");
  if (handle_chinese_chars) text = text.replace(BERT_IDEOGRAPHS, " $& ");
  if (strip_accents ?? lowercase) text = text.normalize("NFD").replace(BERT_ACCENTS, "");
  // The native library lowercases letter by letter, so a word never ends in the final sigma ς.
  return lowercase ? text.replaceAll("Σ", "σ").toLowerCase() : text;
}

/** SentencePiece's normalizer, for which the library only guesses NFKC. `charsmap` has a trie, then the replacements. */
function precompiledNormalizer(charsmap) {
  const bytes = Uint8Array.from(atob(charsmap), (byte) => byte.charCodeAt(0));
  const [trieBytes] = new Uint32Array(bytes.buffer, 0, 1);
  const trie = new Uint32Array(bytes.buffer, 4, trieBytes / 4); // a double array, as the Darts library lays it out
  const replacements = bytes.subarray(4 + trieBytes);
  const children = (node) => node ^ ((trie[node] >>> 10) << ((trie[node] & 0x200) >>> 6));
  const [encoder, decoder] = [new TextEncoder(), new TextDecoder("utf-8", { ignoreBOM: true })];

  /** What replaces the shortest beginning of `text` that the trie has. */
  function replacement(text) {
    let node = children(0);
    for (const byte of encoder.encode(text)) {
      const unit = trie[node ^ byte];
      if (byte === 0 || (unit & 0x800000ff) !== byte) return undefined;
      node = children(node ^ byte);
      if (unit & 0x100) {
        const start = trie[node] & 0x7fffffff;
        return decoder.decode(replacements.subarray(start, replacements.indexOf(0, start)));
      }
    }
  }

  // The native library replaces a grapheme of under six bytes as a whole, and any other character by character.
  const byCharacter = (grapheme) => Array.from(grapheme, (each) => replacement(each) ?? each).join("");
  const normalize = ({ segment }) =>
    (encoder.encode(segment).length < 6 ? replacement(segment) : undefined) ?? byCharacter(segment);
  const graphemes = new Intl.Segmenter();
  return (text) => Array.from(graphemes.segment(text), normalize).join("");
}

function patchPreTokenizer(step, settings, library) {
  const rewrite = (change) => (step.pattern = new RegExp(change(step.pattern.source), step.pattern.flags));
  if (step instanceof library.DigitsPreTokenizer) {
    rewrite((source) => source.replaceAll("\\d", "\\p{N}"));
  } else if (step instanceof library.ByteLevelPreTokenizer) {
    rewrite((source) => source.replaceAll("\\s", "\\p{White_Space}").replaceAll("\\S", "\\P{White_Space}"));
  } else if (step instanceof library.BertPreTokenizer) {
    step.pre_tokenize_text = (text) => text.replace(BERT_PUNCTUATION, " $& ").split(SPACES).filter(Boolean);
  } else if (settings.type === "WhitespaceSplit") {
    step.pre_tokenize_text = (text) => text.split(SPACES).filter(Boolean);
  } else if (step instanceof library.SplitPreTokenizer) {
    rewrite((source) => source.replaceAll("'[sS]", "'[sSſ]")); // Natively, (?i:'s) also matches the long s.
    step.pre_tokenize_text = (text) => split(text, step.pattern, settings);
  } else if (step instanceof library.MetaspacePreTokenizer && settings.split !== false) {
    const mark = step.pre_tokenize_text.bind(step);
    const marks = new RegExp(`\\u{${step.replacement.codePointAt(0).toString(16)}}`, "gu");
    step.pre_tokenize_text = (text, options) => split(mark(text, options)[0], marks, { behavior: "MergedWithNext" });
  }
}

const JOINS = {
  MergedWithPrevious: (previous, next) => !previous && next,
  MergedWithNext: (previous, next) => previous && !next,
  Contiguous: (previous, next) => previous === next,
};

/** `behavior` says what becomes of the delimiters: the matches, or with `invert` the text between them. */
function split(text, pattern, { behavior, invert = false }) {
  const words = [];
  let end = 0;
  let wasDelimiter;
  const add = (piece, isDelimiter) => {
    if (piece === "" || (isDelimiter && behavior === "Removed")) return;
    if (words.length && JOINS[behavior]?.(wasDelimiter, isDelimiter)) words[words.length - 1] += piece;
    else words.push(piece);
    wasDelimiter = isDelimiter;
  };
  for (const match of text.matchAll(pattern)) {
    add(text.slice(end, match.index), invert);
    add(match[0], !invert);
    end = match.index + match[0].length;
  }
  add(text.slice(end), invert);
  return words;
}

function patchDecoder(step, library) {
  if (step instanceof library.ByteFallbackDecoder) {
    step.text_decoder = { decode: decodeByteRun };
  } else if (step instanceof library.ByteLevelDecoder) {
    // Natively, an added token is decoded literally only if it has a character outside the byte-level alphabet.
    step.added_tokens = step.added_tokens.filter(({ content }) => [...content].some((c) => !(c in step.byte_decoder)));
  }
}

/** Decodes byte-fallback tokens. As natively, one invalid byte turns the whole run into replacement characters. */
function decodeByteRun(bytes) {
  try {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(bytes);
  } catch {
    return "\ufffd".repeat(bytes.length);
  }
}

function lacksUnknownToken(model) {
  return model.type === "BPE" && !model.unk_token && !model.byte_fallback;
}

/** The native BPE drops a character that it has no token for, and then merges across the gap. */
function dropUnknownCharacters(model) {
  const merge = model.bpe.bind(model);
  model.bpe = (word) => merge([...word].filter((character) => model.tokens_to_ids.has(character)).join(""));
}

const parsed = (bytes) => JSON.parse(new TextDecoder("utf-8", { fatal: true }).decode(bytes));
const encoded = (definition) => new TextEncoder().encode(JSON.stringify(definition));

/** A tokenizer.json that Python's heap has room for, or undefined if it is not JSON with merges. */
export function withoutMerges(bytes) {
  try {
    const definition = parsed(bytes);
    return definition.model.merges ? encoded({ ...definition, model: { ...definition.model, merges: [] } }) : undefined;
  } catch {
    return undefined; // Python says what is wrong with it.
  }
}

/** Undoes `withoutMerges`, and keeps the changes that Python made outside the model. */
export const withMerges = (outline, original) => encoded({ ...parsed(outline), model: parsed(original).model });
