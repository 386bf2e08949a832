//! The few kernel messages that date a fault which memory does not, or that tell why a card has no
//! driver. All else in a log is for `explain`.

use super::pci::RDMA_PCI_DRIVERS;

#[derive(Debug, PartialEq)]
pub enum Message<'a> {
    Timeout {
        netdev: &'a str,
    },
    Card {
        address: &'a str,
        driver: &'a str,
        news: CardNews,
    },
    /// `device` is a PCI address, or soft-RoCE's name.
    CqOverrun {
        device: &'a str,
        cqn: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CardNews {
    ProbeFailed(i32),
    Fatal,
    Started,
    Other,
}

/// How mlx5, mlx4, mthca and cxgb4 say that they have given up on a card.
const FATAL: [&str; 4] = [
    "Fatal error ",
    "Internal error detected",
    "Catastrophic error detected",
    "encountered fatal error",
];
/// How mlx5 and mlx4 say that they have it running, again or for the first time.
const STARTED: [&str; 3] = ["firmware version", "recovery succeeded", "was ended, ret=0"];
const TIMEOUTS: [&str; 3] = ["transmit timeout", "TX timeout detected", "NETDEV WATCHDOG"];

/// As mlx5 says it, as mlx4 and mthca do, and as soft-RoCE does since Linux 6.9.
fn overrun_cq(text: &str) -> Option<u32> {
    let between = |start, end| text.split_once(start)?.1.strip_suffix(end);
    let hex = between("CQ error on CQN 0x", ", syndrome 0x1")
        .or_else(|| between("CQ overrun on CQN ", ""));
    match hex {
        Some(number) => u32::from_str_radix(number, 16).ok(),
        None => between("cq#", " rxe_cq_post: queue full")?.parse().ok(),
    }
}

pub fn read(text: &str) -> Option<Message<'_>> {
    let (subject, rest) = text.split_once(": ")?;
    if subject == "NETDEV WATCHDOG" {
        let netdev = rest.split(' ').next()?;
        return Some(Message::Timeout { netdev });
    }
    let mut words = subject.split(' ');
    if let Some(cqn) = overrun_cq(rest) {
        let device = words.next_back()?;
        return Some(Message::CqOverrun { device, cqn });
    }
    if TIMEOUTS.iter().any(|timeout| rest.starts_with(timeout)) {
        let netdev = words.next_back()?;
        return Some(Message::Timeout { netdev });
    }
    let driver = words
        .next()
        .filter(|driver| RDMA_PCI_DRIVERS.contains(driver))?;
    // Before Linux 6.9, the address follows the colon.
    let address = words.next().or(rest
        .strip_prefix("probe of ")
        .and_then(|rest| rest.split(' ').next()))?;
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| rest.contains(phrase));
    let errno = rest
        .rsplit_once(" failed with error ")
        .filter(|_| rest.starts_with("probe "));
    let news = match errno.and_then(|(_, errno)| errno.parse().ok()) {
        Some(errno) => CardNews::ProbeFailed(errno),
        None if says(&FATAL) => CardNews::Fatal,
        None if says(&STARTED) => CardNews::Started,
        None => CardNews::Other,
    };
    Some(Message::Card {
        address,
        driver,
        news,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_timeout_names_its_interface_in_every_form() {
        for text in [
            "ib3: transmit timeout: latency 1200 msecs",
            "mlx5_core 0000:3b:00.0 ib3: TX timeout detected",
            "NETDEV WATCHDOG: ib3 (mlx5_core): transmit queue 4 timed out",
            "mlx5_core 0000:3b:00.0 ib3: NETDEV WATCHDOG: CPU: 2: transmit queue 4 timed out 10240 ms",
        ] {
            assert_eq!(
                read(text),
                Some(Message::Timeout { netdev: "ib3" }),
                "{text}"
            );
        }
    }

    #[test]
    fn only_an_rdma_drivers_messages_are_news_of_a_card() {
        let news = |text| match read(text) {
            Some(Message::Card {
                address: "0000:3b:00.0",
                news,
                ..
            }) => Some(news),
            _ => None,
        };
        let failed = Some(CardNews::ProbeFailed(-11));
        assert_eq!(
            news("mlx4_core: probe of 0000:3b:00.0 failed with error -11"),
            failed
        );
        assert_eq!(
            news("mlx4_core 0000:3b:00.0: probe with driver mlx4_core failed with error -11"),
            failed
        );
        assert_eq!(
            news("mlx5_core 0000:3b:00.0: poll_health:785:(pid 0): Fatal error 1 detected"),
            Some(CardNews::Fatal)
        );
        assert_eq!(
            news("nvme 0000:3b:00.0: probe with driver nvme failed with error -11"),
            None
        );
    }

    #[test]
    fn an_overrun_names_its_cq_and_an_access_violation_is_none() {
        let overrun = |device, cqn| Some(Message::CqOverrun { device, cqn });
        let mlx5 = "mlx5_core 0000:3b:00.0: cq_err_event_notifier:515:(pid 0): CQ error on CQN 0x41f, syndrome 0x";
        assert_eq!(read(&format!("{mlx5}1")), overrun("0000:3b:00.0", 0x41f));
        assert!(matches!(
            read(&format!("{mlx5}2")),
            Some(Message::Card { .. })
        ));
        assert_eq!(
            read("mlx4_core 0000:3b:00.0: CQ overrun on CQN 00009a"),
            overrun("0000:3b:00.0", 0x9a)
        );
        assert_eq!(
            read("infiniband rxe0: cq#12 rxe_cq_post: queue full"),
            overrun("rxe0", 12)
        );
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_card_is_named_by_one_word_of_the_message(text in "(mlx5_core|probe of|failed with error|[ :é0-9-]){0,12}") {
            if let Some(Message::Card { address, .. }) = read(&text) {
                prop_assert!(text.contains(address) && !address.contains(' '));
            }
        }
    }
}
