//! Logs that keep a message in a field: JSON, the journal's export format, and CSV.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::stamp::{decimal, integer};
use super::{MAX_LINE_BYTES, Message, Source, host_name, pattern};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Field {
    Text,
    Host,
    Time,
    /// The uptime at which the kernel printed the message. It outranks `ReceivedMicros`.
    PrintedMicros,
    /// The uptime at which the journal received the message.
    ReceivedMicros,
    WallMicros,
    Transport,
    BootId,
}

fn field(name: &str) -> Option<Field> {
    Some(match name.trim().to_ascii_lowercase().as_str() {
        "message" | "msg" | "log" | "line" | "text" | "_raw" | "stdout" | "stderr" => Field::Text,
        "_hostname" | "hostname" | "host" | "node" | "pod" => Field::Host,
        "time" | "timestamp" | "@timestamp" | "_time" | "date" | "ts" => Field::Time,
        "_source_monotonic_timestamp" => Field::PrintedMicros,
        "__monotonic_timestamp" => Field::ReceivedMicros,
        "__realtime_timestamp" => Field::WallMicros,
        "_transport" => Field::Transport,
        "_boot_id" => Field::BootId,
        _ => return None,
    })
}

/// Some lines of a log, and what the other fields of their entry say about them.
#[derive(Default)]
pub struct Entry {
    pub text: String,
    /// The host, the time and the source that all the lines share.
    pub frame: Message,
    fields: Vec<Field>,
}

impl Entry {
    fn set(&mut self, field: Field, value: &str) {
        let frame = &mut self.frame;
        let number = integer(value).map(|whole| whole as f64).or(decimal(value));
        match field {
            Field::Text => {
                self.text.push_str(value);
                self.text.push('\n');
            }
            Field::Host => frame.host = Some(host_name(value)),
            Field::Time => match number {
                Some(seconds) => frame.stamp.set_seconds(seconds, value),
                None => frame.stamp.find_date(value),
            },
            Field::ReceivedMicros if self.fields.contains(&Field::PrintedMicros) => {}
            Field::PrintedMicros | Field::ReceivedMicros | Field::WallMicros => {
                if let Some(micros) = number {
                    frame.stamp.set_seconds(micros / 1e6, "");
                }
            }
            Field::Transport if value == "kernel" => frame.source = Source::Kernel,
            Field::Transport => frame.source = Source::Program,
            Field::BootId => frame.boot_id = u128::from_str_radix(value, 16).ok(),
        }
        self.fields.push(field);
    }
}

/// What a CSV file's heading has shown.
struct Table {
    separator: u8,
    columns: Vec<Option<Field>>,
}

impl Table {
    fn from_heading(line: &str) -> Option<Self> {
        [b',', b';', b'\t'].into_iter().find_map(|separator| {
            let names = cells(line, separator);
            let columns: Vec<_> = names.iter().map(|name| field(name)).collect();
            let is_heading = columns.len() > 1 && columns.contains(&Some(Field::Text));
            is_heading.then_some(Self { separator, columns })
        })
    }

    fn row(&self, line: &str) -> Option<Entry> {
        let mut entry = Entry::default();
        for (column, cell) in self.columns.iter().zip(cells(line, self.separator)) {
            if let Some(field) = column {
                entry.set(*field, &cell);
            }
        }
        (!entry.text.is_empty()).then_some(entry)
    }
}

/// Reads entries, of which one may take many lines.
#[derive(Default)]
pub struct Entries {
    /// The entry whose fields stand on lines of their own, and of which more may come.
    open: Entry,
    /// The bytes of a message that the journal has written as an indented array.
    bytes: Option<Vec<u8>>,
    /// Ansible says everything twice: as `stdout`, and then as `stdout_lines`.
    is_in_second_copy: bool,
    table: Option<Table>,
}

impl Entries {
    /// Whether the line may be part of an entry, and so has to be read even if it holds no anchor.
    pub fn wants(&self, line: &[u8]) -> bool {
        self.bytes.is_some()
            || matches!(
                line.trim_ascii_start(),
                [b'"' | b'}' | b'_', ..] | [b'M', b'E', b'S', ..]
            )
    }

    /// Ends the open entry, which may be empty.
    pub fn close(&mut self) -> Entry {
        self.is_in_second_copy = false;
        std::mem::take(&mut self.open)
    }

    /// Returns the entries that this line completes, or `None` if the line is plain text.
    pub fn take(&mut self, line: &str, may_be_heading: bool) -> Option<Vec<Entry>> {
        let line = line.trim_start_matches('\u{feff}').trim();
        self.take_row(line, may_be_heading)
            .or_else(|| self.take_member(line))
            .or_else(|| take_object(line))
    }

    fn take_row(&mut self, line: &str, may_be_heading: bool) -> Option<Vec<Entry>> {
        if let Some(table) = &self.table {
            return Some(vec![table.row(line)?]);
        }
        if !may_be_heading {
            return None;
        }
        self.table = Some(Table::from_heading(line)?);
        Some(Vec::new())
    }

    /// Takes a line of indented JSON, or the journal's `NAME=value`.
    fn take_member(&mut self, line: &str) -> Option<Vec<Entry>> {
        static MEMBER: LazyLock<Regex> =
            LazyLock::new(|| pattern(r#"^(?:"([^"\s]+)" ?: *(.*?),?|(_[A-Z_]+|MESSAGE)=(.*))$"#));
        let item = line.trim_end_matches(',');
        if self.bytes.is_some() {
            self.take_byte(item);
            return Some(Vec::new());
        }
        if line.starts_with('}') {
            return Some(vec![self.close()]);
        }
        if line.starts_with(['"', '_', 'M'])
            && let Some(found) = MEMBER.captures(line)
        {
            let (_, [name, value]) = found.extract();
            return Some(Vec::from_iter(self.take_named_value(name, value)));
        }
        // A string alone is an item of an array of lines.
        if !item.starts_with('"') {
            return None;
        }
        let text = serde_json::from_str(item).ok()?;
        if self.is_in_second_copy {
            return Some(Vec::new());
        }
        Some(vec![Entry {
            text,
            ..Entry::default()
        }])
    }

    /// Takes one item of an array of bytes. Anything else ends the array.
    fn take_byte(&mut self, item: &str) {
        let mut bytes = self.bytes.take().unwrap_or_default();
        match item.parse() {
            Ok(byte) if bytes.len() < MAX_LINE_BYTES => {
                bytes.push(byte);
                self.bytes = Some(bytes);
            }
            _ => self.open.set(Field::Text, &String::from_utf8_lossy(&bytes)),
        }
    }

    /// A field that comes a second time begins the next entry. Returns the entry that this ends.
    fn take_named_value(&mut self, name: &str, value: &str) -> Option<Entry> {
        let repeats_text = name.ends_with("_lines") && self.open.fields.contains(&Field::Text);
        self.is_in_second_copy = repeats_text || name == "stdout_lines" && self.is_in_second_copy;
        let field = field(name)?;
        let mut ended = None;
        if self.open.fields.contains(&field) {
            ended = Some(self.close());
        }
        match value {
            "[" if name == "MESSAGE" => self.bytes = Some(Vec::new()),
            "[" | "\"\"" => {}
            _ => {
                let unquoted = serde_json::from_str(value).unwrap_or(value.to_owned());
                self.open.set(field, &unquoted);
            }
        }
        ended
    }
}

fn cells(line: &str, separator: u8) -> Vec<String> {
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .delimiter(separator)
        .from_reader(line.as_bytes());
    reader
        .deserialize()
        .next()
        .and_then(Result::ok)
        .unwrap_or_default()
}

/// Takes JSON on one line, which may follow an event stream's `data:` or Ansible's `=>`.
fn take_object(line: &str) -> Option<Vec<Entry>> {
    if !line.contains("{\"") {
        return None;
    }
    let (before, object) = line.split_at(line.find("{\"")?);
    if before.len() >= 8 && !before.ends_with("=> ") {
        return None;
    }
    let mut values = serde_json::Deserializer::from_str(object).into_iter();
    let mut entries = Vec::new();
    collect(&values.next()?.ok()?, &mut entries);
    (!entries.is_empty()).then_some(entries)
}

/// Adds an entry for each object, at any depth, that holds text.
fn collect(value: &Value, entries: &mut Vec<Entry>) {
    let Some(members) = value.as_object() else {
        return;
    };
    let mut entry = Entry::default();
    for (name, member) in members {
        let is_second_copy = name
            .strip_suffix("_lines")
            .is_some_and(|whole| members.contains_key(whole));
        match (field(name), member) {
            (Some(field), Value::String(text)) => entry.set(field, text),
            (Some(field), Value::Number(number)) => entry.set(field, &number.to_string()),
            // The journal writes a message that holds control codes as an array of bytes.
            (Some(Field::Text), Value::Array(items)) if items.iter().all(Value::is_u64) => {
                let bytes: Vec<_> = items
                    .iter()
                    .filter_map(Value::as_u64)
                    .map(|byte| byte as u8)
                    .collect();
                entry.set(Field::Text, &String::from_utf8_lossy(&bytes));
            }
            _ if is_second_copy => {}
            (_, Value::Array(items)) => {
                for item in items {
                    match item {
                        Value::String(text) => entry.set(Field::Text, text),
                        _ => collect(item, entries),
                    }
                }
            }
            _ => collect(member, entries),
        }
    }
    if !entry.text.is_empty() {
        entries.push(entry);
    }
}
