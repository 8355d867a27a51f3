# shellcheck shell=sh
# What lies beside the records of 3.sql in a state folder of format 3. Run it in that folder.
#
# gVisor's own files restore only on the runsc and the CPU that wrote them, so this checkpoint is
# sound to cryobox and not to runsc.
digest=86b405c80fad831d41a2f89a93b46116bf43399670a6075dc896c7a4bfabf7bb
root=private/images/roots/$digest/rootfs
mkdir -p private/images/names "$root/dev/shm" "$root/proc" "$root/sys" "$root/tmp" "$root/.cryobox"
ln -s $digest private/images/names/team+tools:1
echo '{"size":6}' >"$root/../image.json"
echo '{"envs":{"A":"b"},"workdir":"/app"}' >"$root/.cryobox-image.json"
: >"$root/tmp/.cryobox"
mkdir "$root/app" && echo image >"$root/app/file"

for checkpoint in ab2ea141e5c9750620d0 d61e7902517949ce9a96; do
    mkdir -p private/checkpoints/$checkpoint
    echo state >private/checkpoints/$checkpoint/checkpoint.img
    echo '{"root":{"path":"/"},"mounts":[{"destination":"/.cryobox","source":"/"}]}' \
        >private/checkpoints/$checkpoint/config.json
done

for program in agents/98119d94e6a3b8b17ca70a208ad49f89cf6c594a09eff52b76595559badb04cb/cryobox \
    runscs/00000000000000000000000000000003/runsc; do
    mkdir -p "private/${program%/*}"
    ln -s /bin/false private/$program
done

mkdir -p downloads/4102444800-example
echo download >downloads/4102444800-example/file
ln -s alice downloads/4102444800-example/.token
