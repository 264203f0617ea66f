# Like pip: it installs what needs/ lists, and uninstalls nothing.
set -eu
mkdir -p site
for package in $(ls needs); do
    [ "$package" != unknown ] || { echo no-such-package && exit 1; }
    [ -e "site/$package" ] || : >"site/$package"
done
