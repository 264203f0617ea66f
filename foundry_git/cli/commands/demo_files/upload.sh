# It stands for an upload whose answer is lost the first time.
tried="$(git rev-parse --git-common-dir)/tried-$GIT_FOUNDRY_RUN"
echo "sending pages.tar"
if [ ! -e "$tried" ]; then
    touch "$tried"
    echo "the connection was reset before the receipt came"
    exit 1
fi
echo "uploaded"
