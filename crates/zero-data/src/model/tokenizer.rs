//! `tokenizer.json` with the settings beside it applied, as `AutoTokenizer.from_pretrained` applies them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use serde_json::{Map, Value};
use tokenizers::{AddedToken, Encoding};

use super::class::{Class, fix_mistral_regex};
use super::files::{self, ADDED_TOKENS, CONFIG, Folder, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG};
use crate::error::{Checked, Problem};
use crate::{Error, Result};

/// The tokens that have names in every tokenizer, in the order in which new ones get their ids.
const NAMED: [&str; 7] = ["bos_token", END, "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
/// What settings and templates call the end-of-text token.
pub const END: &str = "eos_token";
pub const NO_END_TOKEN: &str =
    "the model names no end-of-text token; set `eos_token` in its tokenizer_config.json";
const LISTED: &str = "added_tokens_decoder";

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// The tokens that a template knows by name, such as `bos_token`.
    named: Map<String, Value>,
}

impl Tokenizer {
    pub fn read(folder: Folder<'_>) -> Result<Self> {
        let path = folder.0.join(TOKENIZER);
        let unusable = |error| Error::file(&path, format!("cannot be used, and text needs it: {error}"));
        let file = files::decode(&fs::read(&path).map_err(|error| unusable(error.into()))?, &path)?;
        let stored: tokenizers::Tokenizer = file.parse().map_err(unusable)?;
        let (mut settings, config) = (folder.object(TOKENIZER_CONFIG)?, folder.object(CONFIG)?);
        let class = Class::choose(&settings, &config, &file);
        drop(file);

        // Settings that list the added tokens replace the older files.
        if !settings.contains_key(LISTED) {
            settings.extend(folder.object(SPECIAL_TOKENS)?);
        }
        for (name, token) in class.default_tokens() {
            settings.entry(*name).or_insert((*token).into());
        }
        let (named, special) = special_tokens(&settings);
        let added = added_tokens(folder, &settings, &stored, &special)?;

        let build = || -> tokenizers::Result<_> {
            let mut inner = class.build(stored, &settings)?;
            // The file may ask for both, but padding would be trained on and truncation would go uncounted.
            inner.with_padding(None).with_truncation(None)?;
            let is_named = |token: &AddedToken| named.values().any(|named| *named == token.content);
            inner.add_tokens(added.into_values().map(|mut token| {
                token.special |= is_named(&token);
                token
            }))?;
            if class == Class::Qwen2 {
                inner.add_tokens(special.iter().map(|token| AddedToken::from(&*token.content, true)))?;
            } else {
                let known: BTreeSet<_> = inner.get_added_vocabulary().get_vocab().keys().cloned().collect();
                inner.add_tokens(special.into_iter().filter(|token| !known.contains(&token.content)))?;
            }
            let is_on = |name: &str| settings.get(name).is_some_and(|value| value == true);
            inner.set_encode_special_tokens(is_on("split_special_tokens"));
            if is_on("fix_mistral_regex") {
                fix_mistral_regex(&mut inner, &config)?;
            }
            Ok(inner)
        };
        let mut tokenizer = Self { inner: build().map_err(unusable)?, named };
        if !tokenizer.named.contains_key(END) {
            // Only an added token keeps its id in a template's text.
            let mut added = tokenizer.inner.get_added_tokens_decoder();
            let end = files::end_ids(&config).iter().find_map(|id| added.remove(id));
            tokenizer.named.extend(end.map(|token| (END.to_owned(), token.content.into())));
        }
        Ok(tokenizer)
    }

    pub fn named(&self) -> &Map<String, Value> {
        &self.named
    }

    /// The end-of-text token, if the model names one.
    pub fn end(&self) -> Option<(&str, u32)> {
        let text = self.named.get(END)?.as_str()?;
        Some((text, self.inner.token_to_id(text)?))
    }

    /// The tokens that are found in text before it is split, with their ids.
    pub fn added(&self) -> impl Iterator<Item = (&u32, &AddedToken)> {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().iter()
    }

    /// One more than the highest id that it can give.
    pub fn id_limit(&self) -> Checked<usize> {
        // Those that it adds by itself need not be in its vocabulary.
        let own = self.encode("", true)?;
        let ids = self.inner.get_vocab(true).into_values().chain(own.get_ids().iter().copied());
        Ok(ids.max().map_or(0, |id| id as usize + 1))
    }

    pub fn encode(&self, text: &str, adds_special: bool) -> Checked<Encoding> {
        self.inner.encode(text, adds_special).map_err(|error| Problem(format!("cannot tokenize: {error}")))
    }

    /// Each token's text. A character that spans tokens goes to the last of them.
    pub fn spell(&self, ids: &[u32]) -> Vec<String> {
        let mut stream = self.inner.decode_stream(false);
        let spell = |&id: &u32| match self.inner.id_to_token(id) {
            Some(token) if self.inner.get_decoder().is_none() => token,
            Some(token) => stream.step(id).map_or(token, Option::unwrap_or_default),
            None => format!("<{id}>"),
        };
        ids.iter().map(spell).collect()
    }
}

/// The named tokens' texts, and all the special tokens in the order in which transformers adds them.
fn special_tokens(settings: &Map<String, Value>) -> (Map<String, Value>, Vec<AddedToken>) {
    let extra = ["extra_special_tokens", "additional_special_tokens"].map(|name| settings.get(name));
    let others =
        settings.iter().filter(|(name, _)| name.ends_with("_token") && !NAMED.contains(&name.as_str()));
    let named = (NAMED.iter().filter_map(|name| settings.get_key_value(*name)))
        .chain(others)
        .chain(extra[0].and_then(Value::as_object).into_iter().flatten());
    let named: Vec<_> = named.filter_map(|(name, token)| Some((name, added_token(token, true)?))).collect();
    let listed = extra.into_iter().flatten().filter_map(Value::as_array).find(|list| !list.is_empty());
    let listed = listed.into_iter().flatten().filter_map(|token| added_token(token, true));
    let texts = named.iter().map(|(name, token)| ((*name).clone(), token.content.clone().into())).collect();
    (texts, named.into_iter().map(|(_, token)| token).chain(listed).collect())
}

/// By the ids that the files give them, which only decide their order.
fn added_tokens(
    folder: Folder<'_>,
    settings: &Map<String, Value>,
    stored: &tokenizers::Tokenizer,
    special: &[AddedToken],
) -> Result<BTreeMap<u64, AddedToken>> {
    let invalid = |name: &str, what: &str| Error::file(&folder.0.join(name), format!("must map {what}"));
    if let Some(listed) = settings.get(LISTED) {
        let entry = |(id, token): (&String, _)| Some((id.parse().ok()?, added_token(token, false)?));
        let tokens = listed.as_object().and_then(|listed| listed.iter().map(entry).collect());
        return tokens.ok_or_else(|| invalid(TOKENIZER_CONFIG, "ids to tokens in `added_tokens_decoder`"));
    }
    let entry = |(text, id): (String, Value)| {
        let is_special = special.iter().any(|token| token.content == text);
        Some((id.as_u64()?, AddedToken::from(text, is_special)))
    };
    let tokens: Option<BTreeMap<_, _>> = folder.object(ADDED_TOKENS)?.into_iter().map(entry).collect();
    let mut tokens = tokens.ok_or_else(|| invalid(ADDED_TOKENS, "tokens to ids"))?;
    tokens.extend(stored.get_added_tokens_decoder().into_iter().map(|(id, token)| (id.into(), token)));
    Ok(tokens)
}

/// A token that settings give as text, or as an object with its options.
fn added_token(given: &Value, is_special: bool) -> Option<AddedToken> {
    let text = given.as_str().or(given["content"].as_str()).filter(|text| !text.is_empty())?;
    let is_on = |name: &str| given[name] == true;
    let token = AddedToken::from(text, is_special || is_on("special"));
    let normalized = given["normalized"].as_bool().unwrap_or(token.normalized);
    Some(
        token
            .single_word(is_on("single_word"))
            .lstrip(is_on("lstrip"))
            .rstrip(is_on("rstrip"))
            .normalized(normalized),
    )
}
