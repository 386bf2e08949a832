//! Follows the storage clients' connections, and records those that are down.

use std::collections::BTreeMap;
use std::time::Duration;

use qptrace_trace::{
    BootTime, Consumer, ConsumerKey, ConsumerState, Record, Settings, UnreadConsumer,
};

use crate::consumers::{Client, Consumers, Stamp, Survey, Unread};
use crate::sampler::Pass;
use crate::sampler::table::QueueTable;

/// Listing the node's mounts, or its tasks, takes thousands of reads.
const BETWEEN_LISTINGS: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Clients {
    known: BTreeMap<ConsumerKey, Consumer>,
    unread: Vec<UnreadConsumer>,
    next_look: BootTime,
    next_listing: BootTime,
}

impl Clients {
    pub fn pass(
        &mut self,
        pass: &Pass,
        settings: &Settings,
        table: &mut QueueTable,
        records: &mut Vec<Record>,
    ) {
        if pass.t < self.next_look || settings.filtered {
            return;
        }
        self.next_look = pass.t + settings.stall_after() / 4;
        if let Some(consumers) = pass.consumers {
            self.look(pass, consumers, table, records);
        }
    }

    /// Returns the consumers that could not be read at the last look.
    pub fn unread(&self) -> Vec<UnreadConsumer> {
        self.unread.clone()
    }

    fn look(
        &mut self,
        pass: &Pass,
        consumers: &Consumers,
        table: &mut QueueTable,
        records: &mut Vec<Record>,
    ) {
        let is_listing = pass.t >= self.next_listing;
        if is_listing {
            self.next_listing = pass.t + BETWEEN_LISTINGS;
            consumers.forget_mounts();
        }
        let survey = survey(pass, consumers);
        let unread = survey.unread.iter().map(|(module, _, why)| UnreadConsumer {
            name: (*module).to_owned(),
            is_unused: *why == Unread::Unused,
            is_in_doubt: *why == Unread::InDoubt,
        });
        self.unread = unread.collect();

        let clients = survey.clients.iter();
        let down: Vec<_> = clients
            .filter(|client| client.state == ConsumerState::Down)
            .collect();
        let wants_tasks = down
            .iter()
            .any(|client| is_listing || !self.was_down(client));
        let blocked = if wants_tasks {
            consumers.blocked(pass.memory, &down)
        } else {
            None
        };
        // This has one item for each client that is down, in their order.
        let mut blocked = blocked.into_iter().flatten();

        let mut missing = std::mem::take(&mut self.known);
        for client in &survey.clients {
            let key = client.serves.key();
            let before = missing.remove(&key);
            let mut now = consumer_of(pass, client, before.as_ref());
            if is_down(&now) {
                now.blocked = blocked.next().or(now.blocked);
            }
            let is_selected = now
                .device
                .as_ref()
                .is_none_or(|device| table.selection.has_device(device));
            if is_selected && is_news(before.as_ref(), &now) {
                records.push(record(pass.t, &now));
            }
            // A disk appears, and is mounted, long after its queues.
            if before.is_none_or(|before| before.serves != now.serves) {
                describe_queues_again(table, &key);
            }
            self.known.insert(key, now);
        }
        self.follow_missing(pass.t, missing, &survey, records);
    }

    fn was_down(&self, client: &Client) -> bool {
        self.known.get(&client.serves.key()).is_some_and(is_down)
    }

    /// Handles the clients that were known, and that this survey has not found.
    fn follow_missing(
        &mut self,
        t: BootTime,
        missing: BTreeMap<ConsumerKey, Consumer>,
        survey: &Survey,
        records: &mut Vec<Record>,
    ) {
        for (key, consumer) in missing {
            let mut unread = survey.unread.iter();
            if unread.any(|(_, kind, why)| *kind == key.0 && *why != Unread::Unused) {
                // A client that could not be read has not gone, and its outage has not ended.
                self.known.insert(key, consumer);
            } else if is_down(&consumer) {
                let state = ConsumerState::Gone;
                records.push(record(t, &Consumer { state, ..consumer }));
            }
        }
    }

    pub fn frame(&self, t: BootTime, records: &mut Vec<Record>) {
        let down = self.known.values().filter(|known| is_down(known));
        records.extend(down.map(|known| record(t, known)));
    }
}

fn survey(pass: &Pass, consumers: &Consumers) -> Survey {
    let devices: Vec<_> = pass.devices().iter().map(|device| device.address).collect();
    let unix_ns = pass.t.0.saturating_add_signed(pass.target.wall_offset_ns());
    consumers.survey(
        pass.memory,
        &devices,
        Duration::from_nanos(unix_ns).as_secs(),
    )
}

/// Has the next pass describe the queues again that may serve this client.
fn describe_queues_again(table: &mut QueueTable, client: &ConsumerKey) {
    for queue in table.queues.values_mut() {
        let info = &queue.info;
        if !info.user
            && info.may_retry()
            && info
                .serves
                .as_ref()
                .is_none_or(|serves| serves.key() == *client)
        {
            queue.describe_again();
        }
    }
}

/// Only outages are recorded: their start, each change in them, and their end.
fn is_news(before: Option<&Consumer>, now: &Consumer) -> bool {
    (before.is_some_and(is_down) || is_down(now)) && before != Some(now)
}

fn is_down(consumer: &Consumer) -> bool {
    consumer.state == ConsumerState::Down
}

fn record(t: BootTime, consumer: &Consumer) -> Record {
    let consumer = Box::new(consumer.clone());
    Record::Consumer { t, consumer }
}

/// Describes a client. Where its structs no longer tell, what was known of it `before` still holds.
fn consumer_of(pass: &Pass, client: &Client, before: Option<&Consumer>) -> Consumer {
    let device = client.device.and_then(|device| pass.device_at(device));
    let dates = client
        .dates
        .iter()
        .map(|(stamp, by)| (time_of(pass, *stamp), *by));
    let earliest = dates.filter(|(t, _)| *t < pass.t).min_by_key(|(t, _)| *t);
    let (since, dated_by) = earliest.unzip();
    let outage = before.filter(|before| is_down(before));
    Consumer {
        serves: client.serves.clone(),
        state: client.state,
        peer: client.peer.clone(),
        device: device
            .map(|device| device.name.clone())
            .or_else(|| before?.device.clone()),
        port: client.port,
        since: outage.map_or(since, |outage| outage.since),
        dated_by: outage.map_or(dated_by, |outage| outage.dated_by),
        attempts: client.attempts,
        blocked: outage.and_then(|outage| outage.blocked.clone()),
    }
}

fn time_of(pass: &Pass, stamp: Stamp) -> BootTime {
    let before = |t: BootTime, seconds: u64| {
        BootTime(t.0.saturating_sub(seconds.saturating_mul(1_000_000_000)))
    };
    match stamp {
        Stamp::Jiffies(jiffies) => pass.jiffies.boot_time(jiffies),
        Stamp::SecondsBefore(seconds, jiffies) => before(pass.jiffies.boot_time(jiffies), seconds),
        Stamp::SecondsAgo(seconds) => before(pass.t, seconds),
        Stamp::Nanoseconds(nanos) => BootTime(nanos),
    }
}
