//! The routes about volumes.

use super::Routes;

pub fn routes() -> Routes {
    Routes::new()
}
