//! Visits every text of a record through its JSON, so that a field added later is not forgotten.

use std::any::type_name;
use std::fmt::Write;

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::fields;
use super::names::Names;

/// A text that is no variant of any enum and no field of any struct.
const MARK: &str = "?";
/// In a place, this step stands for every index of an array and every key of a map.
const ANY_STEP: &str = "*";

/// Whether each place in a record can hold any text. JSON alone does not tell a map from a struct,
/// or a string from an enum.
pub type OpenPlaces = FxHashMap<String, bool>;

/// Returns `item` with each of its texts redacted.
pub fn redact<T: Serialize + DeserializeOwned>(
    item: T,
    names: &mut Names,
    open_places: &mut OpenPlaces,
) -> Result<T> {
    let mut value = serde_json::to_value(&item)?;
    let tag = |name| value[name].as_str().unwrap_or_default();
    let mut visit = Visit {
        item: &item,
        place: format!("{} {} {}", type_name::<T>(), tag("type"), tag("kind")),
        pointer: String::new(),
        has_changed: false,
        names,
        open_places,
    };
    visit.value("", &mut value);
    if !visit.has_changed {
        return Ok(item);
    }
    serde_json::from_value(value).context("cannot redact a record")
}

/// A walk through the JSON of one item.
struct Visit<'a, T> {
    item: &'a T,
    /// The JSON pointer to the value that is being visited.
    pointer: String,
    /// The item's type and the pointer without its indexes and keys. All items of a type have the
    /// same places.
    place: String,
    has_changed: bool,
    names: &'a mut Names,
    open_places: &'a mut OpenPlaces,
}

impl<T: Serialize + DeserializeOwned> Visit<'_, T> {
    /// Redacts `value` in place. `field` is the name of the nearest struct field that holds it.
    fn value(&mut self, field: &str, value: &mut Value) {
        match value {
            Value::String(text) if !self.is_variant(text) => *text = self.text(field, text),
            Value::Array(items) => {
                for (index, item) in items.iter_mut().enumerate() {
                    self.child(&index.to_string(), ANY_STEP, field, item);
                }
            }
            Value::Object(entries) if entries.is_empty() => {}
            Value::Object(entries) if self.is_map() => {
                for (key, mut entry) in std::mem::take(entries) {
                    // A JSON pointer escapes these two characters.
                    let step = key.replace('~', "~0").replace('/', "~1");
                    self.child(&step, ANY_STEP, field, &mut entry);
                    entries.insert(self.text(field, &key), entry);
                }
            }
            Value::Object(members) => {
                for (name, member) in members {
                    self.child(name, name, name, member);
                }
            }
            _ => {}
        }
    }

    fn child(&mut self, pointer_step: &str, place_step: &str, field: &str, value: &mut Value) {
        let pointer_length = self.pointer.len();
        let place_length = self.place.len();
        // Writing to a string cannot fail.
        let _ = write!(self.pointer, "/{pointer_step}");
        let _ = write!(self.place, "/{place_step}");
        self.value(field, value);
        self.pointer.truncate(pointer_length);
        self.place.truncate(place_length);
    }

    fn text(&mut self, field: &str, text: &str) -> String {
        let shown = self.names.show(fields::of_record_field(field), text);
        self.has_changed |= shown != text;
        shown
    }

    /// Whether `text`, the value being visited, names a variant of an enum.
    fn is_variant(&mut self, text: &str) -> bool {
        let is_in_name = |byte: u8| byte.is_ascii_alphabetic() || b"-_".contains(&byte);
        text.bytes().all(is_in_name) && !self.is_open(|_| MARK.into())
    }

    /// Whether the object being visited is a map, whose keys may be any text, and not a struct.
    fn is_map(&mut self) -> bool {
        self.is_open(with_marked_key)
    }

    /// Whether the item's type takes a made-up text at this place, and gives that text back. `mark`
    /// puts the text into the value that is there now.
    fn is_open(&mut self, mark: fn(&Value) -> Value) -> bool {
        if let Some(known) = self.open_places.get(&self.place) {
            return *known;
        }
        let survives = || {
            let mut whole = serde_json::to_value(self.item).ok()?;
            let here = whole.pointer_mut(&self.pointer)?;
            let marked = mark(here);
            here.clone_from(&marked);
            let again = serde_json::to_value(serde_json::from_value::<T>(whole).ok()?).ok()?;
            Some(again.pointer(&self.pointer) == Some(&marked))
        };
        let is_open = survives() == Some(true);
        self.open_places.insert(self.place.clone(), is_open);
        is_open
    }
}

/// Returns a copy of `object` with one more entry, whose key is [`MARK`].
fn with_marked_key(object: &Value) -> Value {
    let mut entries = object.as_object().cloned().unwrap_or_default();
    let sample = entries.values().next().cloned().unwrap_or_default();
    entries.insert(MARK.to_owned(), sample);
    entries.into()
}
