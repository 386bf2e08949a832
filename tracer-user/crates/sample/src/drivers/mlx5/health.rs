//! What mlx5 has concluded about a card, whether or not the card has an RDMA device.

use qptrace_target::layout::offsets;
use qptrace_target::{
    Field, KernelAddress, KernelMemory, Layout, MissingField, ReadResult, Symbols,
};
use qptrace_trace::DeviceFault;

use crate::rdma::pci::BoundDevices;
use crate::rdma::{Card, Health};

offsets! {
    pub struct HealthFields in "mlx5_ib" {
        core_device: "mlx5_ib_dev.mdev",
        state: "mlx5_core_dev.state",
        missed_checks: "mlx5_core_dev.priv.health.miss_counter",
    }
}

offsets! {
    pub struct TimerFields in "vmlinux" {
        whole: "timer_list",
        pending: "timer_list.entry.pprev",
        due: "timer_list.expires",
    }
}

const DEVICE_INTERNAL_ERROR: u64 = 2;
/// The count at which the driver logs that the device's health is compromised.
const MISSED_CHECKS_LIMIT: u32 = 3;
/// In every tree, the count of missed checks is followed by the firmware's last syndrome.
const SYNDROME: u64 = 4;
/// The syndrome is followed by the sensor by which the check found a fatal error, or by 0.
const FATAL_SENSOR: Field = Field::new(8, 4);
/// The firmware's last heartbeat lies between the check's timer and the count of missed checks.
const HEARTBEAT_SIZE: u32 = 4;

pub struct HealthReader {
    fields: HealthFields,
    timer: Option<TimerFields>,
    cards: Option<BoundDevices>,
}

impl HealthReader {
    pub fn new(layout: &Layout, symbols: &Symbols) -> Result<Self, MissingField> {
        let driver = symbols.address(Some("mlx5_core"), "mlx5_core_driver");
        Ok(Self {
            fields: HealthFields::resolve(layout)?,
            timer: TimerFields::resolve(layout).ok(),
            cards: driver.and_then(|driver| BoundDevices::new(layout, driver).ok()),
        })
    }

    pub fn of_device(
        &self,
        memory: &dyn KernelMemory,
        device: KernelAddress,
    ) -> ReadResult<Health> {
        self.of_core(memory, memory.pointer(device + self.fields.core_device)?)
    }

    pub fn of_cards(&self, memory: &dyn KernelMemory) -> Vec<Card> {
        let Some(bound) = &self.cards else {
            return Vec::new();
        };
        let cards = bound.list(memory).into_iter().filter_map(|function| {
            let health = self.of_core(memory, function.data).ok()?;
            Some(Card {
                is_unwell_virtual: health.is_unwell() && bound.is_virtual(memory, &function),
                pci_address: function.address,
                health,
            })
        });
        cards.collect()
    }

    fn of_core(&self, memory: &dyn KernelMemory, core: KernelAddress) -> ReadResult<Health> {
        let fields = &self.fields;
        let [state, missed] = memory.fields(core, [fields.state, fields.missed_checks])?;
        let [syndrome] = memory.array(core + fields.missed_checks + SYNDROME)?;
        let mut health = Health {
            syndrome: (syndrome != 0).then_some(syndrome),
            ..Health::default()
        };
        let missed = missed as u32;
        if state == DEVICE_INTERNAL_ERROR {
            health.fault = Some(DeviceFault::ErrorState);
            health.stopped_on_purpose = self.when_checks_were_stopped(memory, core);
        } else if missed >= MISSED_CHECKS_LIMIT {
            // Dead firmware leaves the state as it was. Only the missed checks show it.
            health.fault = Some(DeviceFault::MissedHealthChecks { missed });
        }
        Ok(health)
    }

    /// The driver stops its health check before it tears a card down or resets the firmware, and
    /// only then forces the error state. After a fault, either the check has named a sensor, or it
    /// is still running, as when the PCI bus reports the error.
    fn when_checks_were_stopped(
        &self,
        memory: &dyn KernelMemory,
        core: KernelAddress,
    ) -> Option<u32> {
        let timer = self.timer?;
        let missed_checks = core + self.fields.missed_checks;
        let sensor = memory.field(missed_checks, FATAL_SENSOR).ok()?;
        let address = missed_checks - Field::new(timer.whole.size + HEARTBEAT_SIZE, 0);
        let [pending, due] = memory.fields(address, [timer.pending, timer.due]).ok()?;
        (sensor == 0 && pending == 0).then_some(due as u32)
    }
}
