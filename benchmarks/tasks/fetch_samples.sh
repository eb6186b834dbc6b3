#!/usr/bin/env bash
# Gathers photographs in FOLDER/images and recorded speech in FOLDER/speech, from Debian 12's packages. Installs nothing.
# Usage: benchmarks/tasks/fetch_samples.sh FOLDER
set -euo pipefail
mkdir -p "${1:?give a folder}"/{images,speech}
out=$(realpath "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
apt-get download opencv-doc python3-skimage mate-backgrounds pocketsphinx-testdata asterisk-core-sounds-en-wav
for package in *.deb; do dpkg-deb -x "$package" .; done

# By name, since the packages also hold drawings, and several views of one scene.
opencv=usr/share/doc/opencv-doc/examples
cp $opencv/data/{aero1,aloeL,apple,baboon,blox,board,building,butterfly,ela_original,fruits,home,left,left01}.jpg \
    $opencv/data/{leuvenA,licenseplate_motion,messi5,orange,pca_test1,squirrel_cls,stuff}.jpg \
    $opencv/data/{basketball1,box_in_scene,cards,chicky_512,graf1,rubberwhale1,smarties,sudoku}.png \
    $opencv/text/scenetext0?.jpg $opencv/hfs/data/*.jpg \
    usr/lib/python3/dist-packages/skimage/data/{astronaut,brick,camera,chelsea,clock_motion,coffee,coins}.png \
    usr/lib/python3/dist-packages/skimage/data/{grass.png,gravel.png,motorcycle_left.png,rocket.jpg} \
    usr/share/backgrounds/mate/nature/*.jpg "$out/images"

cp usr/share/pocketsphinx/test/data/{cards,librivox}/*.wav "$out/speech"
# Telephone prompts of about 4 to 10 seconds.
find usr/share/asterisk/sounds/en_US_f_Allison -maxdepth 1 -name '*.wav' -size +64k -size -160k -exec cp {} "$out/speech" \;
