//! The initiator of iSCSI's extensions for RDMA.

use super::reader::{Connection, ConsumerSpec, Node, Reader};
use super::scsi::{self, ScsiHosts};
use crate::target::layout::offsets;
use crate::trace::{Serves, ServiceKind};

const MODULE: &str = "ib_iser";

pub const SPEC: ConsumerSpec = ConsumerSpec {
    module: MODULE,
    fields: &[Fields::FIELDS, scsi::fields_in(MODULE)],
    client_list: None,
    open: |layout, _| {
        let fields = Fields::resolve(layout).ok()?;
        Some(Box::new(Iser(fields, ScsiHosts::resolve(layout).ok()?)))
    },
};

offsets! {
    struct Fields in "ib_iser" {
        context: "iser_conn.ib_conn",
        qp: "iser_conn.ib_conn.qp",
        connection: "iser_conn.iscsi_conn",
        session: "iscsi_conn.session",
        host: "iscsi_session.host",
    }
}

struct Iser(Fields, ScsiHosts);

impl Reader for Iser {
    fn serves(&self, node: &Node, qp: &Connection) -> Option<Serves> {
        let (Self(f, scsi), memory) = (self, node.memory);
        let own = qp.context? - f.context;
        memory.follow(own, f.qp).filter(|own| *own == qp.qp)?;
        let session = memory.follow(memory.follow(own, f.connection)?, f.session)?;
        scsi.served_by(node, ServiceKind::Iser, memory.follow(session, f.host)?)
            .ok()
    }
}
