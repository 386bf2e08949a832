//! What mlx5 has concluded about a card, whether or not that has an RDMA device.

use crate::rdma::Health;
use crate::rdma::pci::BoundDevices;
use crate::target::layout::offsets;
use crate::target::{KernelAddress, KernelMemory, Layout, MissingField, ReadResult, Symbols};
use crate::trace::DeviceFault;

offsets! {
    pub struct HealthFields in "mlx5_ib" {
        core_device: "mlx5_ib_dev.mdev",
        state: "mlx5_core_dev.state",
        missed_checks: "mlx5_core_dev.priv.health.miss_counter",
    }
}

const DEVICE_INTERNAL_ERROR: u64 = 2;
/// The count at which the driver logs that the device's health is compromised.
const MISSED_CHECKS_LIMIT: u32 = 3;
/// The last syndrome that the firmware gave follows that count in every tree.
const SYNDROME: u64 = 4;

pub struct HealthReader {
    fields: HealthFields,
    cards: Option<BoundDevices>,
}

impl HealthReader {
    pub fn new(layout: &Layout, symbols: &Symbols) -> Result<Self, MissingField> {
        let driver = symbols.address(Some("mlx5_core"), "mlx5_core_driver");
        Ok(Self {
            fields: HealthFields::resolve(layout)?,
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

    pub fn of_cards(&self, memory: &dyn KernelMemory) -> Vec<(String, Health)> {
        let cards = self.cards.iter().flat_map(|cards| cards.list(memory));
        let read = |(address, core)| Some((address, self.of_core(memory, core).ok()?));
        cards.filter_map(read).collect()
    }

    fn of_core(&self, memory: &dyn KernelMemory, core: KernelAddress) -> ReadResult<Health> {
        let fields = &self.fields;
        let [state, missed] = memory.fields(core, [fields.state, fields.missed_checks])?;
        let [syndrome] = memory.array(core + fields.missed_checks + SYNDROME)?;
        Ok(Health {
            // Dead firmware leaves the state as it was. Only the missed checks show it.
            fault: match (state, missed as u32) {
                (DEVICE_INTERNAL_ERROR, _) => Some(DeviceFault::ErrorState),
                (_, missed @ MISSED_CHECKS_LIMIT..) => {
                    Some(DeviceFault::MissedHealthChecks { missed })
                }
                _ => None,
            },
            syndrome: Some(syndrome).filter(|syndrome| *syndrome != 0),
        })
    }
}
