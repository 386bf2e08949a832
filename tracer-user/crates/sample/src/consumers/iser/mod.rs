//! The initiator of iSCSI's extensions for RDMA.

mod discovery;

use qptrace_target::layout::offsets;
use qptrace_target::{KernelAddress, KernelMemory, MissingField, ReadError, ReadResult};
use qptrace_trace::{ConsumerState, Serves, ServiceKind};

use super::device_tree::DeviceTree;
use super::reader::{Client, Connection, ConsumerSpec, MAX_LIST, Node, Reader, Stamp};
use crate::rdma::discovery::object::Object;

const MODULE: &str = "ib_iser";
const TRANSPORT: &str = "scsi_transport_iscsi";

pub const SPEC: ConsumerSpec = ConsumerSpec {
    module: MODULE,
    kind: ServiceKind::Iser,
    fields: &[Fields::FIELDS],
    roots: |search| Ok(Sessions::new(search.node)?.list(search.node.memory)?),
    discovery: discovery::STEPS,
    open: |layout, node| {
        Ok(Box::new(Iser {
            fields: Fields::resolve(layout)?,
            tree: node.anchors.tree()?,
            sessions: Sessions::new(node)?,
        }))
    },
};

offsets! {
    struct Fields in "ib_iser" {
        device: "iscsi_cls_session.dev",
        state: "iscsi_cls_session.state",
        give_up_after: "iscsi_cls_session.recovery_tmo",
        given_up_at: "iscsi_cls_session.recovery_work.timer.expires",
    }
    optional {
        context: "iser_conn.ib_conn",
        qp: "iser_conn.ib_conn.qp",
        connection: "iser_conn.iscsi_conn",
        library_session: "iscsi_conn.session",
        session: "iscsi_session.cls_session",
    }
}

// These are the states of a session. A session that has failed becomes free when its timer runs
// out; its disks then give errors, and the daemon goes on trying to log in.
const LOGGED_IN: u64 = 0;
const FAILED: u64 = 1;
const FREE: u64 = 2;

/// The kernel's list of iSCSI sessions, which also has those over TCP.
struct Sessions {
    head: KernelAddress,
    /// iSER's table of transport functions.
    iser: KernelAddress,
}

impl Sessions {
    fn new(node: &Node) -> Result<Self, MissingField> {
        Ok(Self {
            head: node.symbol(TRANSPORT, "sesslist")?,
            iser: node.symbol(MODULE, "iscsi_iser_transport")?,
        })
    }

    /// Lists the sessions over iSER. A session begins with its link, and then has its transport's
    /// table, which lies in a module.
    fn list(&self, memory: &dyn KernelMemory) -> ReadResult<Vec<KernelAddress>> {
        let mut sessions = Vec::new();
        for address in memory.list(self.head, MAX_LIST)? {
            let session = Object::read(memory, address, 24);
            if !session.is_in_image(16) {
                return Err(ReadError::Implausible("a session has no transport"));
            }
            if session.word(16) == self.iser {
                sessions.push(address);
            }
        }
        Ok(sessions)
    }
}

struct Iser {
    fields: Fields,
    tree: DeviceTree,
    sessions: Sessions,
}

impl Iser {
    fn served_by(&self, node: &Node, session: KernelAddress) -> ReadResult<Serves> {
        node.scsi_host_above(&self.tree, ServiceKind::Iser, session + self.fields.device)
    }

    fn client(&self, node: &Node, session: KernelAddress) -> ReadResult<Client> {
        let fields = &self.fields;
        let members = [fields.state, fields.give_up_after, fields.given_up_at];
        let [state, give_up_after, given_up_at] = node.memory.fields(session, members)?;
        let (state, date) = match state {
            LOGGED_IN => (ConsumerState::Up, None),
            FAILED | FREE => (
                ConsumerState::Down,
                Stamp::start_of_timer(give_up_after, given_up_at),
            ),
            _ => return Err(ReadError::Implausible("a session's state is unknown")),
        };
        Ok(Client {
            serves: self.served_by(node, session)?,
            state,
            dates: Vec::from_iter(date),
            ..Client::default()
        })
    }
}

impl Reader for Iser {
    fn serves(&self, node: &Node, qp: &Connection) -> Option<Serves> {
        let fields = &self.fields;
        let memory = node.memory;
        let iser_connection = qp.context? - fields.context?;
        if memory.follow(iser_connection, fields.qp?)? != qp.qp {
            return None;
        }
        let connection = memory.follow(iser_connection, fields.connection?)?;
        let session = memory.follow(
            memory.follow(connection, fields.library_session?)?,
            fields.session?,
        )?;
        self.served_by(node, session).ok()
    }

    fn clients(&self, node: &Node) -> ReadResult<Vec<Client>> {
        let sessions = self.sessions.list(node.memory)?.into_iter();
        sessions.map(|session| self.client(node, session)).collect()
    }
}
