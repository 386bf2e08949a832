//! Knows the words that qptrace can say by itself. Any other word came from outside, and may be a name.
//!
//! `build.rs` takes the words from the source's strings and enums, so a new tag or sentence needs
//! no entry here.

use std::io;
use std::sync::LazyLock;

use rustc_hash::FxHashSet;

const SOURCE_WORDS: &str = include_str!(concat!(env!("OUT_DIR"), "/words.txt"));
/// The words that qptrace passes on from sysfs, from the standard library and from its
/// decompressors, and the usual owners of kernel queues.
const PASSED_ON: &str = "\
    dma fq identity unmanaged blocked sdr ddr qdr fdr fdr10 edr hdr ndr xdr os incomplete corrupt \
    deflate eof isert srpt nvmet rds smc ksmbd cifs rtrs beegfs";
/// The plurals that a message may build from a noun of the source.
const PLURALS: &str = "\
    ages alignments areas arguments attributes bounds callers calls changes codes consumers \
    containers contexts controllers cores cqes domains eqs failures generations guids headers ids \
    instructions layouts lids mappings minutes modes namespaces neighbours netdevs notifications \
    numbers occurrences oopses overruns owners paths pauses pids programs protocols ranges \
    readings reasons refusals registers relocations sections segments sessions srqs subnets \
    threads ticks transports units warnings watchdogs zeros";
/// The further words of the errors that come from nix, serde_json, object and the decompressors.
const LIBRARY_ERRORS: &str = "\
    accepted aligned allows background capabilities chain character column comma compression \
    contains decode decoder decompress descriptor directly edquot eexist einval eio eloop encode \
    encoder enoent enomem enospc enough escape etimedout exchange extra facility family feature \
    field finish finished hex integer interrupted ioctl leading legacy libraries literal lzma \
    magic member needed padding point position recursion required requires reserved restarted \
    seek shutdown single stream string structure uncompressed unicode users whitespace window \
    zlib";
/// The words of the system's error messages are known, up to this errno.
const LAST_ERRNO: i32 = 133;

fn parts(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric())
        .filter(|part| !part.is_empty())
}

fn is_listed(part: &str) -> bool {
    static WORDS: LazyLock<FxHashSet<String>> = LazyLock::new(|| {
        let errors =
            (1..=LAST_ERRNO).map(|errno| format!("{} ", io::Error::from_raw_os_error(errno)));
        let errors: String = errors.collect();
        [SOURCE_WORDS, PASSED_ON, PLURALS, LIBRARY_ERRORS, &errors]
            .into_iter()
            .flat_map(parts)
            .filter(|part| !is_amount(part))
            .map(str::to_lowercase)
            .collect()
    });
    WORDS.contains(&part.to_lowercase())
}

/// Whether `part` is a number, in hexadecimal or with its units, as in `1m05s`.
fn is_amount(part: &str) -> bool {
    if let Some(digits) = part.strip_prefix("0x") {
        return digits.len() <= 8 && digits.chars().all(|c| c.is_ascii_hexdigit());
    }
    part.starts_with(|c: char| c.is_ascii_digit())
        && part
            .chars()
            .all(|c| c.is_ascii_digit() || "dhmnsuBGKMi".contains(c))
}

/// Whether `text` is known words with at most one number. Several numbers could spell an address.
pub fn is_known_tag(text: &str) -> bool {
    let (amounts, words): (Vec<_>, Vec<_>) = parts(text).partition(|part| is_amount(part));
    amounts.len() <= 1 && words.into_iter().all(is_listed) && !text.contains(['/', '.', ':', '@'])
}

/// Whether one word of a sentence is known, or is an amount. A word with a number joined to it, as
/// in `node-7`, is a name.
pub fn is_known_word(word: &str) -> bool {
    let is_joined = |c: char| c.is_alphanumeric() || "_-'".contains(c);
    is_amount(word.strip_prefix('-').unwrap_or(word))
        || (word.chars().all(is_joined) && parts(word).all(is_listed))
}
