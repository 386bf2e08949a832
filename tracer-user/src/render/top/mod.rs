//! Shows the live view. The view runs on a separate thread, so that a terminal that blocks holds up
//! no sampling.

mod columns;
mod look;
mod pages;
mod ports;
mod screen;
mod snapshot;
mod state;
mod table;
#[cfg(test)]
mod tests;
mod trend;

use std::io;
use std::ops::ControlFlow;
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};

use self::look::Look;
use self::screen::Screen;
pub use self::snapshot::Snapshot;
use self::state::State;

/// How long a snapshot may wait while no key is pressed.
const POLL: Duration = Duration::from_millis(100);

/// Runs until the user quits, or there are no more snapshots. `next_snapshot` waits for a snapshot
/// for as long as its argument says.
pub fn show(
    next_snapshot: impl Fn(Duration) -> Result<Snapshot, RecvTimeoutError>,
) -> io::Result<()> {
    let Ok(first) = next_snapshot(Duration::MAX) else {
        return Ok(());
    };
    let shown = ratatui::try_init().and_then(|mut terminal| {
        let shown = draw_until_quit(&mut terminal, State::new(first), next_snapshot);
        let _ = terminal.show_cursor();
        // The terminal's destructor would print, and so panic, on a terminal that has hung up.
        std::mem::forget(terminal);
        shown
    });
    shown.and(ratatui::try_restore())
}

fn draw_until_quit(
    terminal: &mut DefaultTerminal,
    mut state: State,
    next_snapshot: impl Fn(Duration) -> Result<Snapshot, RecvTimeoutError>,
) -> io::Result<()> {
    let mut screen = Screen::new(Look::of_environment());
    let mut needs_drawing = true;
    loop {
        if needs_drawing {
            terminal.draw(|frame| screen.draw(frame, &mut state))?;
            needs_drawing = false;
        }
        if event::poll(POLL)? {
            needs_drawing = true;
            if let Event::Key(key) = event::read()? {
                // The kernel writes over a console just when things go wrong, so Ctrl-L draws all anew.
                if key.code == KeyCode::Char('l') && key.modifiers == KeyModifiers::CONTROL {
                    terminal.resize(terminal.size()?.into())?;
                } else if let ControlFlow::Break(()) = state.press(key) {
                    return Ok(());
                }
            }
        }
        match next_snapshot(Duration::ZERO) {
            Ok(snapshot) => {
                state.take_snapshot(snapshot);
                needs_drawing = true;
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
    }
}
