#!/bin/sh
# Runs inside every new root, after its packages are installed.
set -eu

# Root and the account `user` have one home, whichever way a program looks it up. It stays root's,
# or pip and ssh would distrust it.
useradd --uid 1000 --no-create-home --home-dir /home/user --shell /bin/bash user
install -d -m 0775 -g user /home/user
sed -i 's|^\(root:.*:\)/root:|\1/home/user:|' /etc/passwd

# A sandbox's users are no security boundary, so sudo only has to stay out of the way.
cat > /etc/sudoers.d/cryobox <<'SUDOERS'
Defaults !env_reset, !secure_path, !use_pty, !fqdn, !syslog, !pam_session, !pam_setcred
ALL ALL=(ALL:ALL) NOPASSWD: ALL
SUDOERS
chmod 0440 /etc/sudoers.d/cryobox

# `git commit` refuses to run without an identity.
git config --system user.name 'Sandbox'
git config --system user.email 'sandbox@example.com'
git config --system init.defaultBranch main
git config --system safe.directory '*'

# Nothing supervises services in a sandbox, so packages must not try to start them.
printf '#!/bin/sh\nexit 101\n' > /usr/sbin/policy-rc.d
chmod 0755 /usr/sbin/policy-rc.d

# Every program loads the locale, and one archive opens much faster than a dozen files.
localedef --add-to-archive /usr/lib/locale/C.utf8 >/dev/null
