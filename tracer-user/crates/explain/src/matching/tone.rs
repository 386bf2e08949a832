//! Tells a complaint from routine talk, whatever a message is about.

/// A format for the words with which a message reports trouble.
pub const COMPLAINT: &str = r"\b(?i:fail(s|ed|ing|ure)?|err(or|no)?s?|timeout|tim(ed|ing) ?out|fatal|catas\w*|could ?n[o']t|can ?n?[o']t|unable|refused|reject(ed)?|abort\w*|exceeded|invalid|bad|stuck|hang|hung|stall(ed)?|overflow|overrun|lost|dead|unreachable|denied|corrupt\w*|unexpected|broken|(not |un)respon(ding|sive)|giving up|dropp(ed|ing)|disconnect(ed|ing)|terminate|exhausted|mismatch|violation|out of memory|is (full|offline)|bogus|malformed|illegal|(not |un)handled|wrong|incorrect|sigerr|compromised|resetting|(fw|device|level) reset|unknown (qpn?|completion|event)|duplicate ip)\b|_(ERR|ERROR|FATAL)\b|WARN NET/";

/// The levels of log at which libraries tell of what they try and can do without.
const ROUTINE_LEVELS: [&str; 8] = [
    "NCCL INFO",
    "UCX DIAG",
    "UCX INFO",
    "UCX DEBUG",
    "UCX TRACE",
    "<info>",
    "<debug>",
    "<trace>",
];

/// Whether the last level of log that a text names is a routine level.
pub fn is_chatter(text: &str) -> bool {
    // Searching forwards is much quicker, and nearly always finds nothing.
    ROUTINE_LEVELS
        .iter()
        .any(|level| text.contains(level) && text.rfind(level) > text.rfind("WARN "))
}
